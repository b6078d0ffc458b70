"""Loading the optimizer restores each group's `max_lr` and `min_lr`, which beat the scheduler's.

So `override_opt_param_scheduler` has no effect on them. Under that flag we keep the group's own.
A trainer that does not pass the flag gives its user no way to ask for that, so there we only warn.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....engine.gate import never_raises, should_fix, warn_left_alone
from ....fix import Function
from ..._calls import Arguments, parameter_names
from .groups import ID, LIMITS, ParamGroup, copy_keys, get_limits, get_param_groups

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

MESSAGE = (
    "The checkpoint's max_lr and min_lr would beat the new ones, despite "
    "override_opt_param_scheduler. The fix keeps the new ones, so your --lr now applies."
)
CANNOT_OVERRIDE = (
    "The job asks for another learning rate or weight decay than its checkpoint has, and loading "
    "puts the checkpoint's back. The trainer does not pass override_opt_param_scheduler to "
    "Megatron's scheduler, so the fix cannot tell which you want. To use the new values, resume "
    "without the optimizer's state."
)
FLAGS = ("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler")
# The optimizer's attribute, which it lacks unless its scheduler was given one of those flags.
IS_OVERRIDDEN = "_mcore_fixes_overrides_the_checkpoint"


def wrap_scheduler(original: Function) -> Function:
    names = parameter_names(original)[1:]

    def __init__(self: OptimizerParamScheduler, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        given = Arguments(names, args, kwargs)
        if any(given.get(flag) is not None for flag in FLAGS):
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
    is_overridden = getattr(optimizer, "__dict__", {}).get(IS_OVERRIDDEN)
    for group, before in zip(get_param_groups(optimizer), groups_before):
        if get_limits(group) == get_limits(before):
            continue
        if is_overridden is None:
            warn_left_alone(ID, CANNOT_OVERRIDE)
        elif is_overridden and should_fix(ID, MESSAGE):
            copy_keys(LIMITS, before, group)
