"""The linear layers that experts are built from, Megatron's own and Transformer Engine's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

from ...fix import Function, Target
from .._upstream import LAYERS, TE_LAYERS

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.nn import Module

# The outermost classes, because Transformer Engine's subclasses make their biases anew.
COLUMN_LAYERS = (
    f"{LAYERS}:ColumnParallelLinear",
    f"{TE_LAYERS}:TEColumnParallelLinear",
    f"{TE_LAYERS}:TEColumnParallelGroupedLinear",
)
ROW_LAYERS = (
    f"{LAYERS}:RowParallelLinear",
    f"{TE_LAYERS}:TERowParallelLinear",
    f"{TE_LAYERS}:TERowParallelGroupedLinear",
)


class ExpertLayout(NamedTuple):
    expert_tp_group: ProcessGroup
    dense_tp_sizes: set[int]  # by the config and by the global group, since a config can be stale

    @property
    def has_dense_tp_size(self) -> bool:
        return self.expert_tp_group.size() in self.dense_tp_sizes


def constructor_targets(
    wrap: Callable[[Function], Function], classes: Sequence[str] = (*COLUMN_LAYERS, *ROW_LAYERS)
) -> list[Target]:
    return [Target(wrap, f"{name}.__init__(self)", optional=TE_LAYERS in name) for name in classes]


def is_row_bias(layer: Module, name: str) -> bool:
    """That is the only parameter of an expert that is whole on each rank of its TP group."""
    return name.startswith("bias") and any("RowParallel" in c.__name__ for c in type(layer).__mro__)


def find_expert_layout(layer: Any, arguments: dict[str, Any]) -> ExpertLayout | None:
    """None if the layer is no expert.

    `arguments` are the constructor's, which Transformer Engine's layers do not keep.
    """
    from megatron.core import parallel_state

    if not getattr(layer, "is_expert", arguments.get("is_expert")):
        return None
    if not hasattr(parallel_state, "get_expert_tensor_parallel_group"):  # as in 0.10.0rc0
        return None
    groups = [getattr(layer, "_tp_group", None), getattr(layer, "tp_group", None)]
    groups.append(arguments.get("tp_group"))
    dense_tp_sizes = {layer.config.tensor_model_parallel_size}
    if parallel_state.model_parallel_is_initialized():
        groups.append(parallel_state.get_expert_tensor_parallel_group())
        dense_tp_sizes.add(parallel_state.get_tensor_model_parallel_world_size())
    group = next((group for group in groups if group is not None), None)
    return None if group is None else ExpertLayout(group, dense_tp_sizes)
