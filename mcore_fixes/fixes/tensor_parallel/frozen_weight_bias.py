"""A trainable bias next to a frozen weight never trains.

The linear function for frozen weights adds the bias in its forward pass, and returns no
gradient for it in its backward pass. We fill that gradient in where it is wanted and missing.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ...engine import unwrapping
from ...engine.gate import never_raises, should_fix
from ...fix import CannotWrap, Damage, Fix, Function, Location, Releases, Target, When
from .._upstream import LAYERS

if TYPE_CHECKING:
    from torch import Tensor

ID = "frozen-weight-bias"
MESSAGE = (
    "A trainable bias next to a frozen weight gets no gradient. The fix computes it, so that bias "
    "now trains."
)
FORWARD = Location(f"{LAYERS}:LinearWithFrozenWeight.forward(ctx, input, weight, bias)")
BIAS_INDEX = 2  # among the inputs, after the input and the weight


def wrap(original: Function) -> Function:
    linear = sys.modules[LAYERS].LinearWithFrozenWeight
    if not unwrapping.has_parameters(linear.forward, FORWARD, linear):
        raise CannotWrap("The bias is not the third input of its forward pass.")

    def backward(ctx: Any, grad_output: Tensor, *args: Any, **kwargs: Any) -> Any:
        grads = original(ctx, grad_output, *args, **kwargs)
        if not (_lacks_bias_gradient(ctx, grads) and should_fix(ID, MESSAGE)):
            return grads
        grad_bias = grad_output.flatten(0, -2).sum(0) if grad_output.dim() > 1 else grad_output
        return (*grads[:BIAS_INDEX], grad_bias, *grads[BIAS_INDEX + 1 :])

    return backward


@never_raises(ID)
def _lacks_bias_gradient(ctx: Any, grads: tuple[Tensor | None, ...]) -> bool:
    return bool(ctx.needs_input_grad[BIAS_INDEX] and grads[BIAS_INDEX] is None)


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
    check_finds=("no-gradient", "gradient"),
    targets=[Target(wrap, f"{LAYERS}:LinearWithFrozenWeight.backward(ctx, grad_output)")],
)
