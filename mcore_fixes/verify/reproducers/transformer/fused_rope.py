"""Turns one token of a packed row by a quarter, with the fusion on."""

from __future__ import annotations

import math

from megatron.core.transformer import TransformerConfig

from ....standins import te_rotary
from .. import Absent, _models
from .._common import on_device, plain

RANKS = 1
RIGHT = [0, 2, 0, 0]

if not hasattr(TransformerConfig, "mrope_section"):  # which came in the same release
    raise Absent("This release refuses the fusion with interleaving, and has no scale to drop.")


def run() -> object:
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer import attention

    if rope_utils.fused_apply_rotary_pos_emb_thd is None:  # 0.12 looks for it in an older place
        rope_utils.fused_apply_rotary_pos_emb_thd = lambda t, cu_seqlens, freqs: te_rotary.rotate(
            t, freqs, cu_seqlens
        )
    config = _models.start(rotary_interleaved=True)
    config.apply_rope_fusion = True
    rotated = attention.apply_rotary_pos_emb(
        on_device([[[1, 0, 0, 0]]]),
        on_device([[[[math.pi / 2] * 4]]]),
        config=config,
        cu_seqlens=on_device([0, 1]).int(),
        mscale=2.0,
    )
    return plain(rotated[0, 0])
