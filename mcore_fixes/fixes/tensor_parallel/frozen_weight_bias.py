"""A trainable bias next to a frozen weight never trains.

The linear function for frozen weights adds the bias in its forward pass, and returns no
gradient for it in its backward pass. We fill that gradient in where it is wanted and missing.
"""

from __future__ import annotations

import sys
from typing import Any

from ...engine import layers
from ...engine.gate import acts, inspection
from ...fix import CannotWrap, Damage, Fix, Function, Place, Releases, Target, When
from .._upstream import LAYERS

ID = "frozen-weight-bias"
FORWARD = Place(f"{LAYERS}:LinearWithFrozenWeight.forward(ctx, input, weight, bias)")
BIAS = 2  # after the input and the weight


def wrap(original: Function) -> Function:
    function = sys.modules[LAYERS].LinearWithFrozenWeight
    if not layers.has_parameters(function.forward, FORWARD, function):
        raise CannotWrap("the bias is not the third input of its forward pass")

    def backward(ctx: Any, grad_output: Any, *more: Any, **kwargs: Any) -> Any:
        grads = original(ctx, grad_output, *more, **kwargs)
        if _lacks_the_bias(ctx, grads) and acts(
            ID, "a trainable bias next to a frozen weight got no gradient; computed it"
        ):
            grad_bias = grad_output.flatten(0, -2).sum(0) if grad_output.dim() > 1 else grad_output
            return (*grads[:BIAS], grad_bias, *grads[BIAS + 1 :])
        return grads

    return backward


@inspection(ID)
def _lacks_the_bias(ctx: Any, grads: Any) -> bool:
    return bool(ctx.needs_input_grad[BIAS] and grads[BIAS] is None)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="bias.grad is None in a ColumnParallelLinear whose weight is frozen",
    example="ColumnParallelLinear(4, 2) with a frozen weight, on ones of shape (3, 1, 4), summed, "
    "leaves bias.grad None. It should be 3, 3.",
    checkpoints="In checkpoints from an affected run, those biases were never updated.",
    affected={"megatron-core": Releases("0.5")},
    triggers=[
        When(
            "add_bias_linear",
            only_if="one of Megatron's local layers has a frozen weight and a trainable bias",
        )
    ],
    targets=[Target(wrap, f"{LAYERS}:LinearWithFrozenWeight.backward(ctx, grad_output)")],
)
