"""With label smoothing at TP>1, each rank has a different, wrong loss and gradient.

The smoothing term takes the rank's slice for the whole vocabulary. Upstream's forward pass
records the size that it used. If that is the slice, we work the loss out again from its softmax,
with one all-reduce, and correct `ctx.vocab_size`, which is all that its backward pass lacks.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

ID = "label-smoothing"
MESSAGE = (
    "Label smoothing takes one TP rank's slice for the whole vocabulary. The fix spreads it over "
    "the whole vocabulary."
)
FORWARD = "_VocabParallelCrossEntropy.forward(ctx, vocab_parallel_logits, target, label_smoothing)"
PARAMETERS = ("vocab_parallel_logits", "target", "label_smoothing", "tp_group")


def wrap(original: Function) -> Function:
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(PARAMETERS, args, kwargs)
        tp_group = _find_tp_group_if_smoothed(arguments)
        if tp_group is None:
            return original(ctx, *args, **kwargs)
        label_smoothing = arguments.get("label_smoothing")
        if arguments.get("vocab_parallel_logits").size(-1) == 1 and should_fix(ID, MESSAGE):
            arguments["label_smoothing"] = 0.0  # or upstream would divide by vocab_size - 1
            arguments.pass_to(partial(original, ctx))
            return _compute_smoothed_loss(ctx, label_smoothing, tp_group)
        loss = original(ctx, *args, **kwargs)
        if _smoothed_over_a_slice(ctx, loss) and should_fix(ID, MESSAGE):
            return _compute_smoothed_loss(ctx, label_smoothing, tp_group)
        return loss

    return forward


@never_raises(ID)
def _find_tp_group_if_smoothed(arguments: Arguments) -> ProcessGroup | None:
    from megatron.core import parallel_state

    label_smoothing = arguments.get("label_smoothing")
    if label_smoothing is None or not label_smoothing > 0:
        return None
    if arguments.get("vocab_parallel_logits").dim() != arguments.get("target").dim() + 1:
        return None
    group: ProcessGroup | None = arguments.get("tp_group")
    if group is None:
        group = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
    return group if group is not None and group.size() > 1 else None


@never_raises(ID)
def _smoothed_over_a_slice(ctx: Any, loss: Tensor) -> bool:
    softmax, target_mask, _ = ctx.to_save
    return bool(ctx.vocab_size == softmax.size(-1) and loss.shape == target_mask.shape)


def _compute_smoothed_loss(ctx: Any, label_smoothing: float, tp_group: ProcessGroup) -> Tensor:
    import torch

    # softmax is [..., vocab / TP]. target_mask is true where another rank holds the target.
    softmax, target_mask, local_target = ctx.to_save
    vocab_size = softmax.size(-1) * tp_group.size()
    log_probs = softmax.log()
    at_target = log_probs.gather(-1, local_target.view(*target_mask.shape, 1)).squeeze(-1)
    sums = torch.stack([at_target.masked_fill(target_mask, 0), log_probs.sum(-1)])
    torch.distributed.all_reduce(sums, group=tp_group)
    target_log_prob, sum_of_log_probs = sums
    ctx.label_smoothing, ctx.vocab_size = label_smoothing, vocab_size
    smoothing = label_smoothing * vocab_size / (vocab_size - 1)
    loss: Tensor = (smoothing - 1) * target_log_prob - smoothing * sum_of_log_probs / vocab_size
    return loss


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="vocab_parallel_cross_entropy with label_smoothing differs between TP ranks",
    example="At TP=2, logits 0, 1, 2, 5 with target 3 and smoothing 0.1 give a loss of 0.972 on "
    "one rank and 0.372 on the other. Both should be 0.472, as at TP=1.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.5")},
    triggers=[When("tensor_model_parallel_size > 1", only_if="the loss uses label smoothing")],
    check_finds=("gradient",),
    targets=[
        Target(
            wrap,
            f"megatron.core.tensor_parallel.cross_entropy:{FORWARD}",
            f"megatron.core.ops.loss.cross_entropy:{FORWARD}",
            only_if="label_smoothing",
        )
    ],
    report=f"{MEGATRON_LM}/issues/737",
    needs_own_code=True,
)
