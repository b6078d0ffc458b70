"""With Transformer Engine's fused cross entropy, tokens get each other's weights in the gradient.

Its backward pass reads the incoming gradient as it lies in memory, and Megatron's is transposed.
We make it contiguous. Up to 2.7 the kernel reads only the first token's weight, and up to 2.3 it
also divides by the number of tokens: there we let it multiply by one, and apply the weights after.
"""

from __future__ import annotations

import sys
from typing import Any

from ... import projects
from ...engine.gate import acts, inspection
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._tensors import needs_copy

ID = "te-loss-gradient"
PROJECT = "transformer-engine"
AFFECTED = Releases("2.2", fixed_in="2.11")
LOSS = "transformer_engine.pytorch.cross_entropy"
KERNELS = "transformer_engine.pytorch.triton.cross_entropy"


def _takes(kernel: str, argument: str) -> bool:
    """True for a kernel that has gone: it is the old ones that we know."""
    return argument in getattr(vars(sys.modules[KERNELS]).get(kernel), "arg_names", [argument])


def wrap(original: Function) -> Function:
    reads_one_weight = not _takes("element_mul_kernel", "grad_output_stride")
    divides = reads_one_weight and not _takes("cross_entropy_kernel", "reduce_loss")
    # Later releases make the same copy themselves, so there ours is nothing to report.
    version = projects.version(PROJECT)
    is_news = not version or AFFECTED.include(version) or projects.parse(version).is_prerelease
    said = "the fused loss would give tokens the wrong weights; handed each its own"

    def backward(ctx: Any, grad_output: Any, *args: Any, **kwargs: Any) -> Any:
        if reads_one_weight:
            if _is_per_token(grad_output) and acts(ID, said):
                grad_input, *rest = original(ctx, grad_output.new_ones(()), *args, **kwargs)
                weights = grad_output * grad_output.numel() if divides else grad_output
                return (grad_input.mul_(weights.unsqueeze(-1)), *rest)
        elif needs_copy(grad_output) and acts(ID, said if is_news else None):
            grad_output = grad_output.contiguous()
        return original(ctx, grad_output, *args, **kwargs)

    return backward


@inspection(ID)
def _is_per_token(grad_output: Any) -> bool:
    return bool(grad_output.numel() > 1)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Masked tokens train, and others do not, with cross_entropy_fusion_impl='te'",
    example="Three tokens in a micro batch of two, weighted 1 to 6, get the weights 1, 3, 5, 2, 4, "
    "6 in the gradient. Each should get its own.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"transformer-engine": AFFECTED},
    requires="cross_entropy_loss_fusion and cross_entropy_fusion_impl == 'te'",
    triggers=[
        When("micro_batch_size > 1", only_if="tokens have unequal weights, as under a loss mask"),
        When(
            transformer_engine=Releases(fixed_in="2.8"),
            only_if="tokens have unequal weights, as under a loss mask",
        ),
    ],
    targets=[
        Target(
            wrap,
            f"{LOSS}:CrossEntropyFunction.backward(ctx, grad_output)",
        )
    ],
    report="https://github.com/NVIDIA/TransformerEngine/pull/2402",
)
