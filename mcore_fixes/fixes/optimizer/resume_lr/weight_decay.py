"""The scheduler sets the groups' weight decay, before it reads the checkpoint's settings for it.

So the first step has the weight decay of the flags. We have the scheduler step again, by 0.
"""

from __future__ import annotations

import copy
import inspect
from typing import TYPE_CHECKING, Any

from ....engine.gate import never_raises, should_fix
from ....fix import Function
from .groups import ID

if TYPE_CHECKING:
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

MESSAGE = (
    "The first step after loading would use the weight decay of the flags, not the checkpoint's. "
    "The fix sets the checkpoint's."
)
SETTINGS = ("start_wd", "end_wd", "wd_incr_steps", "wd_incr_style")


def wrap(original: Function) -> Function:
    def load_state_dict(self: OptimizerParamScheduler, *args: Any, **kwargs: Any) -> Any:
        settings_before = _read_settings(self)
        result = original(self, *args, **kwargs)
        if settings_before and _has_stale_decay(self, settings_before) and should_fix(ID, MESSAGE):
            self.step(increment=0)
        return result

    return load_state_dict


@never_raises(ID)
def _read_settings(scheduler: OptimizerParamScheduler) -> dict[str, object]:
    return {name: getattr(scheduler, name) for name in SETTINGS}


@never_raises(ID)
def _has_stale_decay(
    scheduler: OptimizerParamScheduler, settings_before: dict[str, object]
) -> bool:
    """Whether the groups have the old settings' decay. Any other is the trainer's choice."""
    if _read_settings(scheduler) == settings_before:
        return False
    with_old_settings = copy.copy(scheduler)
    vars(with_old_settings).update(settings_before)
    actual = [group["weight_decay"] for group in scheduler.optimizer.param_groups]
    return actual == _compute_decays(with_old_settings) and actual != _compute_decays(scheduler)


def _compute_decays(scheduler: OptimizerParamScheduler) -> list[float]:
    takes_group = bool(inspect.signature(scheduler.get_wd).parameters)
    decays = []
    for group in scheduler.optimizer.param_groups:
        decay = scheduler.get_wd(group) if takes_group else scheduler.get_wd()
        decays.append(decay * group.get("wd_mult", 1.0))
    return decays
