"""Takes the softmax of equal scores, under a window and a mask that hides two padding tokens."""

from __future__ import annotations

from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import attention_mask_func

from .. import Absent
from .._common import on_device, parameters_of, plain

RANKS = 1
RIGHT = [0, 0, 1]

if "window_size" not in parameters_of(FusedScaleMaskSoftmax.__init__, "__init__"):
    raise Absent("This release's local attention has no sliding window.")


def run() -> object:
    softmax = FusedScaleMaskSoftmax(
        input_in_fp16=False,
        input_in_bf16=False,
        attn_mask_type=AttnMaskType.causal,
        scaled_masked_softmax_fusion=False,
        mask_func=attention_mask_func,
        softmax_in_fp32=True,
        scale=None,
        window_size=(2, 0),
    )
    mask = on_device([[[[0, 1, 1], [1, 0, 1], [1, 1, 0]]]]).bool()
    return plain(softmax(mask.float() * 0, mask)[0, 0, -1])
