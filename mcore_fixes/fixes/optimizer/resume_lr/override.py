"""Loading the optimizer restores each group's `max_lr` and `min_lr`, which beat the scheduler's.

So `override_opt_param_scheduler` has no effect on them. Under that flag we keep the group's own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....engine.gate import never_raises, should_fix
from ....fix import Function
from .groups import ID, LIMITS, ParamGroup, copy_keys, get_limits, get_param_groups

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

MESSAGE = (
    "The checkpoint's max_lr and min_lr would beat the new ones, despite "
    "override_opt_param_scheduler. The fix keeps the new ones, so your --lr now applies."
)
IS_OVERRIDDEN = "_mcore_fixes_overrides_the_checkpoint"  # the optimizer's attribute


def wrap_scheduler(original: Function) -> Function:
    def __init__(self: OptimizerParamScheduler, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _note_override(self)

    return __init__


@never_raises(ID)
def _note_override(scheduler: OptimizerParamScheduler) -> None:
    _tell_optimizers(scheduler.optimizer, bool(scheduler.override_opt_param_scheduler))


def _tell_optimizers(optimizer: object, is_overridden: bool) -> None:
    vars(optimizer)[IS_OVERRIDDEN] = is_overridden
    for chained in vars(optimizer).get("chained_optimizers", ()):
        _tell_optimizers(chained, is_overridden)


def restore_own_limits(optimizer: MegatronOptimizer, groups_before: list[ParamGroup]) -> None:
    if not getattr(optimizer, "__dict__", {}).get(IS_OVERRIDDEN):
        return
    for group, before in zip(get_param_groups(optimizer), groups_before):
        if get_limits(group) != get_limits(before) and should_fix(ID, MESSAGE):
            copy_keys(LIMITS, before, group)
