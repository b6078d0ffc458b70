"""With label smoothing at TP>1, each rank has a different, wrong loss and gradient.

The smoothing term takes the rank's slice for the whole vocabulary. Upstream's forward pass
records the size that it used. If that is the slice, we work the loss out again from its softmax,
with one all-reduce, and correct the size, which is all that its backward pass lacks.
"""

from __future__ import annotations

from typing import Any

from ..fix import CannotWrap, Fix, Function, Releases, Target
from ..log import announce
from ..recognise import mentions
from ._shared import MEGATRON_LM, tensor_parallel_group

ID = "label-smoothing"
FORWARD = "_VocabParallelCrossEntropy.forward(ctx, vocab_parallel_logits, target, label_smoothing)"


def wrap(original: Function) -> Function:
    import torch

    if not mentions(original, "vocab_size"):
        raise CannotWrap("it does not record the size of the vocabulary")

    def forward(ctx: Any, logits: Any, target: Any, smoothing: float = 0.0, *more: Any) -> Any:
        if not smoothing > 0:
            return original(ctx, logits, target, smoothing, *more)
        group = tensor_parallel_group(more[0] if more else None)
        local, whole = logits.size(-1), logits.size(-1) * group.size()
        # Upstream would divide by zero on slices of one word.
        loss = original(ctx, logits, target, 0.0 if local == 1 < whole else smoothing, *more)
        if ctx.vocab_size == whole and ctx.label_smoothing == smoothing:
            return loss

        announce(ID, "label smoothing saw one rank's slice; spread it over the whole vocabulary")
        softmax, is_elsewhere, local_target = ctx.to_save
        log_probs = softmax.log()
        of_target = log_probs.gather(-1, local_target.view(*target.shape, 1)).squeeze(-1)
        sums = torch.stack([of_target.masked_fill(is_elsewhere, 0), log_probs.sum(-1)])
        torch.distributed.all_reduce(sums, group=group)
        ctx.label_smoothing, ctx.vocab_size = smoothing, whole
        spread = smoothing * whole / (whole - 1)
        return (spread - 1) * sums[0] - spread * sums[1] / whole

    return forward


FIX = Fix(
    id=ID,
    symptom="vocab_parallel_cross_entropy with label_smoothing differs between TP ranks",
    example="At TP=2, logits 0, 1, 2, 5 with target 3 and smoothing 0.1 give a loss of 0.972 on "
    "one rank and 0.372 on the other. Both should be 0.472, as at TP=1.",
    targets=[
        Target(
            wrap,
            f"megatron.core.tensor_parallel.cross_entropy:{FORWARD}",
            f"megatron.core.ops.loss.cross_entropy:{FORWARD}",
        )
    ],
    affected={"megatron-core": Releases("0.5")},
    bug=f"{MEGATRON_LM}/issues/737",
    upstream="pending",
)
