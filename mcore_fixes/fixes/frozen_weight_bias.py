"""A trainable bias next to a frozen weight never trains.

The linear function for frozen weights adds the bias in its forward pass, and returns no
gradient for it in its backward pass. We fill that gradient in where it is wanted and missing.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

from ..fix import CannotWrap, Fix, Function, Releases, Target
from ..log import announce
from ._shared import LAYERS

ID = "frozen-weight-bias"
BIAS = 2  # after the input and the weight


def wrap(original: Function) -> Function:
    forward = sys.modules[LAYERS].LinearWithFrozenWeight.forward
    if list(inspect.signature(forward).parameters)[1:][BIAS] != "bias":
        raise CannotWrap("the bias is not the third input of its forward pass")

    def backward(ctx: Any, grad_output: Any, *more: Any) -> Any:
        grads = original(ctx, grad_output, *more)
        if not ctx.needs_input_grad[BIAS] or grads[BIAS] is not None:
            return grads
        announce(ID, "a trainable bias next to a frozen weight got no gradient; computed it")
        grad_bias = grad_output.reshape(-1, grad_output.size(-1)).sum(0)
        return (*grads[:BIAS], grad_bias, *grads[BIAS + 1 :])

    return backward


FIX = Fix(
    id=ID,
    symptom="bias.grad is None in a ColumnParallelLinear whose weight is frozen",
    example="ColumnParallelLinear(4, 2) with a frozen weight, on ones of shape (3, 1, 4), summed, "
    "leaves bias.grad None. It should be 3, 3.",
    targets=[Target(wrap, f"{LAYERS}:LinearWithFrozenWeight.backward(ctx, grad_output)")],
    affected={"megatron-core": Releases("0.5")},
    bug=None,
    upstream="pending",
)
