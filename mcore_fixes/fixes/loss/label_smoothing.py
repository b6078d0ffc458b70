"""With label smoothing at TP>1, each rank has a different, wrong loss and gradient.

The smoothing term takes the rank's slice for the whole vocabulary. Upstream's forward pass
records the size that it used. If that is the slice, we work the loss out again from its softmax,
with one all-reduce, and correct the size, which is all that its backward pass lacks.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

ID = "label-smoothing"
FORWARD = "_VocabParallelCrossEntropy.forward(ctx, vocab_parallel_logits, target, label_smoothing)"
SAID = "label smoothing saw one rank's slice; spread it over the whole vocabulary"


def wrap(original: Function) -> Function:
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        group = _group_if_smoothed(*args) if len(args) > 2 else None
        if group is None:
            return original(ctx, *args, **kwargs)
        logits, target, smoothing, *more = args
        # Upstream would divide by zero on slices of one word.
        is_one_word = logits.size(-1) == 1 and acts(ID, SAID)
        loss = original(ctx, logits, target, 0.0 if is_one_word else smoothing, *more, **kwargs)
        if is_one_word or (_saw_a_slice(ctx, loss) and acts(ID, SAID)):
            return _smoothed_loss(ctx, smoothing, group)
        return loss

    return forward


@inspection(ID)
def _group_if_smoothed(logits: Any, target: Any, smoothing: Any, group: Any = None, *_: Any) -> Any:
    from megatron.core import parallel_state

    if not smoothing > 0 or logits.dim() != target.dim() + 1:
        return None
    if group is None:
        group = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
    return group if group is not None and group.size() > 1 else None


@inspection(ID)
def _saw_a_slice(ctx: Any, loss: Any) -> bool:
    softmax, is_elsewhere, _ = ctx.to_save
    return bool(ctx.vocab_size == softmax.size(-1) and loss.shape == is_elsewhere.shape)


def _smoothed_loss(ctx: Any, smoothing: float, group: Any) -> Any:
    import torch

    softmax, is_elsewhere, local_target = ctx.to_save
    whole, log_probs = softmax.size(-1) * group.size(), softmax.log()
    of_target = log_probs.gather(-1, local_target.view(*is_elsewhere.shape, 1)).squeeze(-1)
    sums = torch.stack([of_target.masked_fill(is_elsewhere, 0), log_probs.sum(-1)])
    torch.distributed.all_reduce(sums, group=group)
    ctx.label_smoothing, ctx.vocab_size = smoothing, whole
    spread = smoothing * whole / (whole - 1)
    return (spread - 1) * sums[0] - spread * sums[1] / whole


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="vocab_parallel_cross_entropy with label_smoothing differs between TP ranks",
    example="At TP=2, logits 0, 1, 2, 5 with target 3 and smoothing 0.1 give a loss of 0.972 on "
    "one rank and 0.372 on the other. Both should be 0.472, as at TP=1.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.5")},
    triggers=[When("tensor_model_parallel_size > 1", only_if="the loss uses label smoothing")],
    targets=[
        Target(
            wrap,
            f"megatron.core.tensor_parallel.cross_entropy:{FORWARD}",
            f"megatron.core.ops.loss.cross_entropy:{FORWARD}",
        )
    ],
    report=f"{MEGATRON_LM}/issues/737",
)
