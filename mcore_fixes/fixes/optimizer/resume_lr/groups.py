"""An optimizer's parameter groups, and the limits in them that beat the scheduler's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Dict, Iterable

from ....engine.gate import never_raises

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

ID = "resume-lr"
LIMITS = ("max_lr", "min_lr", "start_wd", "end_wd")

ParamGroup = Dict[str, Any]


def get_param_groups(optimizer: MegatronOptimizer) -> list[ParamGroup]:
    """Ask again after loading, which makes new dicts."""
    return _find_param_groups(optimizer) or []


@never_raises(ID)
def _find_param_groups(optimizer: MegatronOptimizer) -> list[ParamGroup]:
    return list(getattr(optimizer.optimizer, "param_groups", ()))


def get_limits(group: ParamGroup) -> list[float | None]:
    return [group.get(name) for name in LIMITS]


def copy_keys(names: Iterable[str], source: ParamGroup, destination: ParamGroup) -> None:
    """A key that the source lacks, the destination loses."""
    for name in names:
        if name in source:
            destination[name] = source[name]
        else:
            destination.pop(name, None)
