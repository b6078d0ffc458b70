"""With Transformer Engine's fused cross entropy, tokens get each other's weights in the gradient.

Its backward pass reads the incoming gradient as it lies in memory, and Megatron's is transposed.
We make it contiguous. Up to 2.7 the kernel reads only the first token's weight, and up to 2.3 it
also divides by the number of tokens: there we let it multiply by one, and apply the weights after.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._tensors import is_noncontiguous

if TYPE_CHECKING:
    from torch import Tensor

ID = "te-loss-gradient"
MESSAGE = (
    "Transformer Engine's fused cross entropy would give tokens the wrong weights in its gradient, "
    "so masked tokens would train. The fix gives each token its own weight."
)
LOSS = "transformer_engine.pytorch.cross_entropy"
KERNELS = "transformer_engine.pytorch.triton.cross_entropy"


def wrap(original: Function) -> Function:
    if not _kernel_lacks("element_mul_kernel", "grad_output_stride"):
        return _with_contiguous_weights(original)
    divides_by_tokens = _kernel_lacks("cross_entropy_kernel", "reduce_loss")
    return _applying_weights_afterwards(original, divides_by_tokens)


def _kernel_lacks(kernel_name: str, parameter: str) -> bool:
    """False for a kernel that has gone, since it is the old kernels that we know."""
    kernel = vars(sys.modules[KERNELS]).get(kernel_name)
    return parameter not in getattr(kernel, "arg_names", [parameter])


def _with_contiguous_weights(original: Function) -> Function:
    def backward(ctx: Any, grad_output: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_noncontiguous(grad_output) and should_fix(ID, MESSAGE):
            grad_output = grad_output.contiguous()
        return original(ctx, grad_output, *args, **kwargs)

    return backward


def _applying_weights_afterwards(original: Function, divides_by_tokens: bool) -> Function:
    def backward(ctx: Any, grad_output: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (_has_a_weight_for_each_token(grad_output) and should_fix(ID, MESSAGE)):
            return original(ctx, grad_output, *args, **kwargs)
        grad_input, *others = original(ctx, grad_output.new_ones(()), *args, **kwargs)
        weights = grad_output * grad_output.numel() if divides_by_tokens else grad_output
        return (grad_input.mul_(weights.unsqueeze(-1)), *others)

    return backward


@never_raises(ID)
def _has_a_weight_for_each_token(grad_output: Tensor) -> bool:
    return grad_output.numel() > 1


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Masked tokens train, and others do not, with cross_entropy_fusion_impl='te'",
    example="Three tokens in a micro batch of two, weighted 1 to 6, get the weights 1, 3, 5, 2, 4, "
    "6 in the gradient. Each should get its own.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"transformer-engine": Releases("2.2", fixed_in="2.11")},
    requires="cross_entropy_loss_fusion and cross_entropy_fusion_impl == 'te'",
    triggers=[
        When("micro_batch_size > 1", only_if="tokens have unequal weights, as under a loss mask"),
        When(
            transformer_engine=Releases(fixed_in="2.8"),
            only_if="tokens have unequal weights, as under a loss mask",
        ),
    ],
    check_finds=("gradient", "layer"),
    targets=[Target(wrap, f"{LOSS}:CrossEntropyFunction.backward(ctx, grad_output)")],
    report="https://github.com/NVIDIA/TransformerEngine/pull/2402",
)
