"""Marking a parameter as sharded over tensor parallelism, so that the norm counts every shard."""

from __future__ import annotations

from typing import Any

from ...fix import Function, Target
from .._upstream import LAYERS

OURS = "_mcore_fixes_marked"
MARKS = ("tensor_model_parallel", "partition_dim", "partition_stride")


def is_unmarked(parameter: Any) -> bool:
    import torch

    is_parameter = isinstance(parameter, torch.nn.Parameter)
    return is_parameter and not getattr(parameter, "tensor_model_parallel", False)


def mark(parameter: Any, dim: int, stride: int = 1) -> None:
    vars(parameter).update(zip(MARKS, (True, dim, stride)), **{OURS: True})


def wrap_marking(original: Function) -> Function:
    """It asserts that there are no marks yet, so ours give way to a trainer's own."""

    def set_attributes(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        attributes = getattr(tensor, "__dict__", {})
        if attributes.pop(OURS, False):
            for name in MARKS:
                attributes.pop(name, None)
        return original(tensor, *args, **kwargs)

    return set_attributes


def giving_way() -> Target:
    return Target(
        wrap_marking, f"{LAYERS}:set_tensor_model_parallel_attributes(tensor)", innermost=True
    )
