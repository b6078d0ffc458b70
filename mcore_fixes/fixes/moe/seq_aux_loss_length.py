"""Under a padding mask, `seq_aux_loss` rounds the mean length of the sequences down.

The loss is divided by the square of that length, so it comes out too large. We scale it by the
square of the ratio, on the device. Where the mean is a whole number, that ratio is exactly 1.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix_uncounted
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from ._router import MOE_UTILS

if TYPE_CHECKING:
    from torch import Tensor

ID = "seq-aux-loss-length"
PARAMETERS = ("probs", "tokens_per_expert", "total_num_tokens", "topk", "num_experts")


def wrap(original: Function) -> Function:
    def switch_load_balancing_loss_func(*args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        arguments = Arguments(PARAMETERS, args, kwargs)
        if _has_a_rounded_length(arguments) and should_fix_uncounted(ID):
            return loss * _compute_correction(arguments).to(loss.dtype)
        return loss

    return switch_load_balancing_loss_func


@never_raises(ID)
def _has_a_rounded_length(arguments: Arguments) -> bool:
    """Only a padding mask makes the length a tensor. Each sequence has its own expert counts."""
    import torch

    length = arguments.get("total_num_tokens")
    if not torch.is_tensor(length) or length.is_floating_point():
        return False
    return bool(len(arguments.get("tokens_per_expert")) > arguments.get("num_experts"))


def _compute_correction(arguments: Arguments) -> Tensor:
    import torch

    counts, used = arguments.get("tokens_per_expert"), arguments.get("total_num_tokens")
    sequences = len(counts) // arguments.get("num_experts")
    mean = counts.sum().double() / (arguments.get("topk") * sequences)
    is_rounded = (used == mean.floor()) & (mean > 0)
    return torch.where(is_rounded, used.clamp(min=1) / mean, 1.0).square()


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Under a padding mask, seq_aux_loss is too large for short sequences",
    example="Two sequences of 2 tokens and of 1 choose one of two experts. The loss is 2.25 times "
    "that of the formula. It should be equal.",
    checkpoints="Existing checkpoints still load, but their routers were trained with a slightly "
    "stronger loss than the coefficient says.",
    affected={"megatron-core": Releases("0.20")},
    triggers=[
        When(
            "num_experts and moe_aux_loss_coeff and micro_batch_size > 1 and 'seq_aux_loss' in "
            "moe_router_load_balancing_type",
            only_if="the router is given a padding mask",
        )
    ],
    targets=[
        Target(
            wrap,
            f"{MOE_UTILS}:switch_load_balancing_loss_func(probs, tokens_per_expert)",
            only_if="total_num_tokens.dtype",
        )
    ],
    observable=False,
)
