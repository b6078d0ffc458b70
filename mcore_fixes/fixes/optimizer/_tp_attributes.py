"""Setting `tensor_model_parallel` on a parameter, so that the gradient norm counts every shard."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...fix import Function, Target
from .._upstream import LAYERS

if TYPE_CHECKING:
    from torch import Tensor

SET_BY_US = "_mcore_fixes_set_tp_attributes"
TP_ATTRIBUTES = ("tensor_model_parallel", "partition_dim", "partition_stride")


def lacks_tp_attributes(value: object) -> bool:
    import torch

    is_parameter = isinstance(value, torch.nn.Parameter)
    return is_parameter and not getattr(value, "tensor_model_parallel", False)


def set_tp_attributes(parameter: Tensor, partition_dim: int, stride: int = 1) -> None:
    vars(parameter).update(
        tensor_model_parallel=True, partition_dim=partition_dim, partition_stride=stride
    )
    setattr(parameter, SET_BY_US, True)


def wrap_setter(original: Function) -> Function:
    """Megatron asserts that the attributes are not set yet, and a trainer may still set them."""

    def set_tensor_model_parallel_attributes(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        attributes = getattr(tensor, "__dict__", {})
        if attributes.pop(SET_BY_US, False):
            for name in TP_ATTRIBUTES:
                attributes.pop(name, None)
        return original(tensor, *args, **kwargs)

    return set_tensor_model_parallel_attributes


SETTER_TARGET = Target(
    wrap_setter, f"{LAYERS}:set_tensor_model_parallel_attributes(tensor)", innermost=True
)
