"""A warning of a bug that we do not cure, because a cure would misread existing checkpoints.

The distributed optimizer puts a group's fp32 parameters first, but saves and loads their state by
the places that they had before. So parameters of mixed dtypes get each other's state.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...engine.log import warn_once
from ...fix import Function, NotNeeded, Releases, Target, When
from .._upstream import DISTRIBUTED_OPTIMIZER

if TYPE_CHECKING:
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

AFFECTED = Releases("0.14", fixed_in="0.20")
TRIGGER = When("use_distributed_optimizer and (bf16 or fp16) and (save or load)", AFFECTED)
MESSAGE = (
    "This distributed optimizer holds fp32 and 16-bit parameters in one group. On this release its "
    "checkpoints then file optimizer state under the wrong parameters, and can load it swapped. "
    "mcore-fixes does not cure that. Resume with --no-load-optim, or see docs/known-bugs.md."
)


def wrap(original: Function) -> Function:
    if not AFFECTED.include_installed("megatron-core"):
        raise NotNeeded("This release is not known to have the bug.")

    def __init__(self: DistributedOptimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        with suppress(AttributeError):  # under Megatron-FSDP, or on a rank without parameters
            if _has_stale_places(self):
                warn_once(MESSAGE)

    return __init__


def _has_stale_places(optimizer: DistributedOptimizer) -> bool:
    return any(
        optimizer.model_param_group_index_map[parameter] != (group_index, position)
        for group_index, fp32_parameters in enumerate(optimizer.model_fp32_groups)
        for position, parameter in enumerate(fp32_parameters)
    )


TARGET = Target(wrap, f"{DISTRIBUTED_OPTIMIZER}.__init__(self)")
