"""At CP>1, tokens count for more on a rank whose part of the sequence has fewer unmasked ones.

Without per-token loss the schedule divides each rank's loss by that rank's own count. We hand it
the mean count instead, which takes one tiny collective. Equal counts stay as they are. So does the
count of a trainer that has weighted its loss by it, which the loss's graph shows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix_uncounted
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Releases, When
from .. import _summing
from .._factors import read_factors
from .._step import Correction, LossOutput, ScheduleCall, register
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

ID = "cp-masked-loss"
AFFECTED = Releases("0.13")


def is_concerned(config: Any) -> bool:
    # With groups that change from one microbatch to the next, not all ranks would come here.
    is_dynamic = getattr(config, "hybrid_context_parallel", False)
    return config.context_parallel_size > 1 and not (config.calculate_per_token_loss or is_dynamic)


def average_tokens_over_cp(step: ScheduleCall, output: LossOutput) -> LossOutput:
    import torch

    cp_group = _find_cp_group(step, output)
    # Only the device knows whether the counts differ.
    if cp_group is None or not should_fix_uncounted(ID):
        return output
    num_tokens = torch.as_tensor(output.num_tokens, device=output.loss.device)
    own = num_tokens.to(torch.float64).reshape(())
    weights = _read_weights(output.loss, own) or [torch.ones_like(own)] * 2
    counts, of_sum, of_mask = _summing.gather(torch.stack([own, *weights]), cp_group).T
    mean = torch.where(counts.sum() > 0, counts.mean(), 1.0)
    is_weighted = _evens_out(of_sum / of_sum.mean(), counts) | _evens_out(of_mask, counts)
    mean = torch.where(is_weighted, own.clamp(min=1), mean).reshape(num_tokens.shape)
    # The schedule wants a whole number, so the loss is scaled up by as much as we round up.
    divisor = mean if num_tokens.is_floating_point() else mean.ceil()
    loss = output.loss * (divisor / mean).to(output.loss.dtype)
    return LossOutput(loss, divisor.to(num_tokens.dtype), output.metrics)


@never_raises(ID)
def _read_weights(loss: Tensor, like: Tensor) -> list[Tensor]:
    """What the loss function has multiplied its masked sum by, and its mask's largest value."""
    import torch

    scalars, mask = read_factors(loss)
    of_sum = torch.ones_like(like)
    for scalar in scalars:
        of_sum = of_sum / scalar.value if scalar.divides else of_sum * scalar.value
    return [of_sum, torch.ones_like(like) if mask is None else mask.max().to(like)]


def _evens_out(weights: Tensor, counts: Tensor) -> Tensor:
    """Whether the ranks' weights make up for nearly all of the difference between their counts."""
    needed = counts / counts.mean()
    evens_out: Tensor = (weights - needed).norm() < 0.1 * (1 - needed).norm()
    return evens_out


@never_raises(ID)
def _find_cp_group(step: ScheduleCall, output: LossOutput) -> ProcessGroup | None:
    """None unless each of several CP ranks is about to divide a training loss by its own count."""
    from megatron.core import parallel_state

    if not isinstance(output, LossOutput) or not output.loss.requires_grad:
        return None
    model = step.arguments.get("model")
    while not hasattr(model, "pg_collection") and hasattr(model, "module"):
        model = model.module
    group: ProcessGroup | None = getattr(getattr(model, "pg_collection", None), "cp", None)
    return group or parallel_state.get_context_parallel_group()


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="At CP>1 an uneven loss mask weights tokens wrongly, without per-token loss",
    example="At CP=2, one token with gradient 8 on one rank and three with 0 on the other give "
    "gradient 4. It should be 2.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": AFFECTED},
    triggers=[
        When(
            "context_parallel_size > 1 and not calculate_per_token_loss",
            only_if="the loss mask is uneven over the sequence",
        )
    ],
    check_finds=("gradient",),
    targets=[register(Correction(ID, AFFECTED, is_concerned, average_tokens_over_cp))],
    report=f"{MEGATRON_LM}/issues/7452",
    observable=False,
)
