"""With a sliding window, local attention applies only one of two masks.

Its plain softmax applies the window in place of the caller's mask, and its fused softmax applies
the caller's mask without the window. We hand the plain softmax both masks, joined.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix, should_fix_uncounted, warn_skipped
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, replacing_attribute
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax

ID = "window-drops-mask"
SOFTMAX = "megatron.core.fusions.fused_softmax:FusedScaleMaskSoftmax"
MESSAGE = (
    "The fused softmax kernel ignores the sliding window. The fix uses the unfused softmax in "
    "layers that have a window."
)
OTHER_MASK = (
    "A layer with a sliding window drops its attention mask. That mask is not four-dimensional, so "
    "the fix cannot tell what it hides, and leaves it dropped. That is right if it only marks "
    "padding at the end of each row. Otherwise pass a [batch, 1, query, key] mask."
)


def wrap_plain(original: Function) -> Function:
    def forward_torch_softmax(self: FusedScaleMaskSoftmax, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(("input", "mask"), args, kwargs)
        joined = _join_masks(arguments.get("input"), arguments.get("mask"), self)
        if joined is None or not should_fix_uncounted(ID):
            return original(self, *args, **kwargs)
        arguments["mask"] = joined
        with replacing_attribute(self, "window_size", None):
            return arguments.pass_to(partial(original, self))

    return forward_torch_softmax


@never_raises(ID)
def _join_masks(scores: Tensor, mask: Tensor | None, softmax: Any) -> Tensor | None:
    import torch

    from megatron.core.transformer.utils import get_sliding_window_causal_mask

    if mask is None:
        return None
    if mask.dim() != 4:  # such as verl's [batch, sequence], which is True for the real tokens
        warn_skipped(ID, OTHER_MASK)
        return None
    if mask.dtype != torch.bool or torch.broadcast_shapes(mask.shape, scores.shape) != scores.shape:
        raise ValueError("the mask is not a boolean one for these scores")
    *_, queries, keys = scores.shape
    joined: Tensor = mask | get_sliding_window_causal_mask(queries, keys, softmax.window_size)
    return joined


def wrap_fused(original: Function) -> Function:
    def forward_fused_softmax(self: FusedScaleMaskSoftmax, *args: Any, **kwargs: Any) -> Any:
        scores = Arguments(["input"], args, kwargs).get("input")
        if _window_hides_more(self, scores) and should_fix(ID, MESSAGE):
            return self.forward_torch_softmax(*args, **kwargs)
        return original(self, *args, **kwargs)

    return forward_fused_softmax


@never_raises(ID)
def _window_hides_more(softmax: FusedScaleMaskSoftmax, scores: Tensor) -> bool:
    """More than the kernel hides anyway."""
    left, right = softmax.window_size
    is_causal = softmax.attn_mask_type.name == "causal"
    reach = scores.size(-1) - 1
    return bool(0 <= left < reach or (not is_causal and 0 <= right < reach))


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With a sliding window, local attention drops the padding mask, or else the window",
    example="A token's window covers three tokens, and the mask hides the first two. It attends "
    "1/3, 1/3, 1/3. It should attend 0, 0, 1.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.15", fixed_in="0.20")},
    requires="window_size and transformer_impl == 'local'",
    triggers=[
        When(only_if="the attention mask hides padding or other documents"),
        When(
            "masked_softmax_fusion and (bf16 or fp16)",
            only_if="some rows have at most 4,096 tokens",
        ),
    ],
    check_finds=("layer",),
    targets=[
        Target(
            wrap_plain,
            f"{SOFTMAX}.forward_torch_softmax(self, input, mask)",
            only_if="self.window_size",
        ),
        Target(
            wrap_fused,
            f"{SOFTMAX}.forward_fused_softmax(self, input, mask)",
            only_if="self.window_size",
        ),
    ],
    report=f"{MEGATRON_LM}/issues/7039",
    observable=False,
    every_rank=False,
)
