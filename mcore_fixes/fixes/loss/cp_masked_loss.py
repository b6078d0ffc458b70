"""At CP>1, tokens count for more on a rank whose part of the sequence has fewer unmasked ones.

Without per-token loss the schedule divides each rank's loss by that rank's own count. We hand it
the mean count instead, which takes one scalar all-reduce. Equal counts stay as they are.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, When
from .._calls import argument
from .._step import TRUE_COUNT, adjusting_the_loss, step_target
from .._upstream import MEGATRON_LM

ID = "cp-masked-loss"


def wrap(original: Function) -> Function:
    model_at = 2 if original.__name__ == "forward_step" else 0

    def adjust(outputs: Any, config: Any, args: Any, kwargs: Any) -> Any:
        loss, tokens, report = outputs
        group = _group(loss, config, argument(args, kwargs, model_at, "model"))
        # Whether the counts differ is known only on the device, so there is nothing to count.
        if group is None or not acts(ID, None):
            return None
        return (*_with_mean_count(loss, tokens, group), report)

    return adjusting_the_loss(original, adjust)


@inspection(ID)
def _group(loss: Any, config: Any, model: Any) -> Any:
    from megatron.core import parallel_state

    if config.context_parallel_size == 1 or not loss.requires_grad:
        return None
    while not hasattr(model, "pg_collection") and hasattr(model, "module"):
        model = model.module
    own = getattr(getattr(model, "pg_collection", None), "cp", None)
    return own or parallel_state.get_context_parallel_group()


def _with_mean_count(loss: Any, tokens: Any, group: Any) -> tuple[Any, Any]:
    """The schedule wants a whole number, so the loss is scaled by as much as we round up."""
    import torch

    tokens = torch.as_tensor(getattr(tokens, TRUE_COUNT, tokens), device=loss.device)
    total = tokens.to(torch.float64, copy=True)
    torch.distributed.all_reduce(total, group=group)
    mean = torch.where(total > 0, total / group.size(), 1.0)
    count = mean if tokens.is_floating_point() else mean.ceil()
    return loss * (count / mean).to(loss.dtype), count.to(tokens.dtype)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="At CP>1 an uneven loss mask weights tokens wrongly, without per-token loss",
    example="At CP=2, one token with gradient 8 on one rank and three with 0 on the other give "
    "gradient 4. It should be 2.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.13")},
    triggers=[
        When(
            "context_parallel_size > 1 and not calculate_per_token_loss",
            only_if="the loss mask is uneven over the sequence",
        )
    ],
    targets=[step_target(wrap)],
    report=f"{MEGATRON_LM}/issues/7452",
    opt_in=True,
    observable=False,
)
