"""Loading the optimizer restores each group's `max_lr` and `min_lr`, which beat the scheduler's.

So `override_opt_param_scheduler` has no effect on them. Under that flag we keep the group's own.
A trainer that does not pass the flag gives its user no way to ask for that. There we stop the job
at its first step, unless something has changed the rate by then.
"""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any

from ....engine.gate import is_chosen, is_on, never_raises, should_fix, warn_skipped
from ....fix import Function
from ... import _optimizers
from ..._calls import Arguments, parameter_names
from .groups import ID, LIMITS, ParamGroup, copy_keys, get_limits, get_param_groups

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

MESSAGE = (
    "The checkpoint's max_lr and min_lr would beat the new ones, despite "
    "override_opt_param_scheduler. The fix keeps the new ones, so your --lr now applies."
)
WHICH_RATE = (
    "The job asks for {asked}, but loading has put back the checkpoint's {loaded}. The trainer "
    "does not pass override_opt_param_scheduler, so the fix cannot tell which you want, and stops "
    "the job. For the checkpoint's values, put them into the job's config. For the new ones, set "
    f"MCORE_FIXES_ENABLE={ID} if the trainer uses Megatron's scheduler, as ms-swift does. With any "
    "other scheduler, as in NeMo 2, resume without the optimizer's state, or set each group's lr "
    "and the scheduler's rates after loading."
)
OTHER_RATE = (
    "The job asks for another learning rate than its checkpoint has, and its first step takes "
    "neither. Check that your scheduler does not go on from the checkpoint's rate."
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
        elif is_chosen(ID) and is_on(ID):
            _choose_override(self)

    return __init__


@never_raises(ID)
def _note_override(scheduler: OptimizerParamScheduler) -> None:
    _tell_optimizers(scheduler.optimizer, bool(scheduler.override_opt_param_scheduler))


@never_raises(ID)
def _choose_override(scheduler: OptimizerParamScheduler) -> None:
    _tell_optimizers(scheduler.optimizer, is_overridden=True)
    scheduler.override_opt_param_scheduler = True
    scheduler.use_checkpoint_opt_param_scheduler = False


def _tell_optimizers(optimizer: object, is_overridden: bool) -> None:
    vars(optimizer)[IS_OVERRIDDEN] = is_overridden
    for chained in vars(optimizer).get("chained_optimizers", ()):
        _tell_optimizers(chained, is_overridden)


def restore_own_limits(optimizer: MegatronOptimizer, groups_before: list[ParamGroup]) -> None:
    is_overridden = getattr(optimizer, "__dict__", {}).get(IS_OVERRIDDEN)
    for index, (group, before) in enumerate(zip(get_param_groups(optimizer), groups_before)):
        if get_limits(group) == get_limits(before):
            continue
        if is_overridden is None and before.get("max_lr") is not None:
            _stop_if_the_old_rate_stays(optimizer, index, before, loaded={**group, "params": []})
        elif is_overridden and should_fix(ID, MESSAGE):
            copy_keys(LIMITS, before, group)


def _stop_if_the_old_rate_stays(
    optimizer: MegatronOptimizer, index: int, asked: ParamGroup, loaded: ParamGroup
) -> None:
    reference, asked_rate = weakref.ref(optimizer), asked["max_lr"]
    changed = [name for name in LIMITS if asked.get(name) != loaded.get(name)]
    message = WHICH_RATE.format(
        asked=" and ".join(f"{name}={asked.get(name)}" for name in changed),
        loaded=" and ".join(f"{name}={loaded.get(name)}" for name in changed),
    )

    def look_at_the_rate() -> None:
        stepping = reference()
        if stepping is None or IS_OVERRIDDEN in vars(stepping):  # a scheduler came after the load
            return
        group = get_param_groups(stepping)[index]
        if get_limits(group) != get_limits(loaded) or group["lr"] == asked_rate != loaded["lr"]:
            return
        if not math.isclose(group["lr"], loaded["lr"], rel_tol=0.05):  # which allows for one step
            warn_skipped(ID, OTHER_RATE)
        elif should_fix(ID, message):
            raise RuntimeError(f"mcore-fixes: {message}")

    _optimizers.before_the_next_step((ID, id(optimizer), index), look_at_the_rate)
