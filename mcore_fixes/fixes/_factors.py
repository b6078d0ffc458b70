"""Reading from the autograd graph what a trainer has multiplied or divided a loss by."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

MOST_NODES = 20
# These come between the factors of a masked sum, and weight nothing.
PLAIN_NODES = (
    "Sum",
    "Add",
    "View",
    "Reshape",
    "ToCopy",
    "Clone",
    "Select",
    "Cat",
    "Stack",
    "Squeeze",
)


class Scalar(NamedTuple):
    node: Any  # of the multiplication or the division
    value: Tensor
    divides: bool


class Factors(NamedTuple):
    scalars: list[Scalar]  # the last one to be applied comes first
    mask: Tensor | None  # the last factor that has a value for each token


def read_factors(loss: Tensor) -> Factors:
    """Follows the first term of each sum, as far as the mask. It launches no kernel."""
    node: Any = loss.grad_fn
    scalars: list[Scalar] = []
    for _ in range(MOST_NODES):
        if node is None:
            break
        inputs = [producer for producer, _ in node.next_functions]
        if node.name() in ("MulBackward0", "DivBackward0") and None in inputs:
            divides = node.name() == "DivBackward0"
            if divides and inputs[0] is None:
                break
            value = node._saved_self if inputs[0] is None else node._saved_other
            if value.numel() > 1:
                return Factors(scalars, None if divides else value)
            # A saved Python number has no dimensions, and under a dispatch mode it has no views.
            scalars.append(Scalar(node, value.reshape(()) if value.dim() else value, divides))
        elif not node.name().startswith(PLAIN_NODES):
            break
        node = next(filter(None, inputs), None)
    return Factors(scalars, None)
