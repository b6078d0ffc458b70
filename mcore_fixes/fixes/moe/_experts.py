"""The layers that experts are built from, Megatron's own and Transformer Engine's."""

from __future__ import annotations

from typing import Any, Callable

from ...fix import Function, Target
from .._upstream import LAYERS, TE_LAYERS

_CLASSES = [
    f"{LAYERS}:ColumnParallelLinear",
    f"{LAYERS}:RowParallelLinear",
    f"{TE_LAYERS}:TEColumnParallelLinear",
    f"{TE_LAYERS}:TERowParallelLinear",
    f"{TE_LAYERS}:TEColumnParallelGroupedLinear",
    f"{TE_LAYERS}:TERowParallelGroupedLinear",
]


def after_each_layer(wrap: Callable[[Function], Function]) -> list[Target]:
    """The outermost constructors: Transformer Engine's classes make their biases anew."""
    return [Target(wrap, f"{name}.__init__(self)", optional=TE_LAYERS in name) for name in _CLASSES]


def is_row_bias(layer: Any, name: str) -> bool:
    """The only parameter of an expert that is whole on each rank of its tensor-parallel group."""
    return name.startswith("bias") and any("RowParallel" in c.__name__ for c in type(layer).__mro__)


def tp_groups(layer: Any, arguments: dict[str, Any]) -> tuple[Any, set[int]]:
    """A layer's expert TP group, or None if it is no expert, and the dense layers' possible sizes.

    By the groups as well as by the config, which can be stale. `arguments` are the constructor's,
    which Transformer Engine's layers do not keep.
    """
    from megatron.core import parallel_state as state

    if not getattr(layer, "is_expert", arguments.get("is_expert")):
        return None, set()
    group = getattr(layer, "_tp_group", None) or getattr(layer, "tp_group", None)
    group = group or arguments.get("tp_group")
    dense = {layer.config.tensor_model_parallel_size}
    if not hasattr(state, "get_expert_tensor_parallel_group"):  # as in 0.10.0rc0
        return None, dense
    if state.model_parallel_is_initialized():
        group = group or state.get_expert_tensor_parallel_group()
        dense.add(state.get_tensor_model_parallel_world_size())
    return group, dense
