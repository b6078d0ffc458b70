"""What we read from Megatron's optimizers."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, Any, Iterator

from torch import Tensor

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer


def list_parts(optimizer: MegatronOptimizer) -> Iterator[Any]:
    """The optimizers of a chain that have parameters on this rank."""
    if hasattr(optimizer, "chained_optimizers"):
        for each in optimizer.chained_optimizers:
            yield from list_parts(each)
    elif getattr(optimizer, "optimizer", None) is not None:
        yield optimizer


def count_steps(optimizer: MegatronOptimizer) -> int:
    """Adam's count, which a checkpoint restores. FusedAdam keeps it by group, torch by tensor."""
    counts = [0]
    for part in list_parts(optimizer):
        for group in part.optimizer.param_groups:
            counts.append(int(group.get("step", 0)))
        for state in islice(part.optimizer.state.values(), 1):
            counts.append(int(state.get("step", 0)))
    return max(counts)


def read_learning_rate(optimizer: MegatronOptimizer) -> float | None:
    groups = [group for part in list_parts(optimizer) for group in part.optimizer.param_groups]
    return max((float(group["lr"]) for group in groups if group["params"]), default=None)


def read_loss_scale(optimizer: MegatronOptimizer) -> Tensor | None:
    """None without a loss scaler, as in bf16."""
    for part in list_parts(optimizer):
        if getattr(part, "grad_scaler", None) is not None:
            scale: Tensor = part.get_loss_scale()
            return scale.double().reshape(())
    return None
