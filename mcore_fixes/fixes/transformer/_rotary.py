"""What the fixes of rotary embeddings share."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from .._upstream import ROPE_UTILS

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

APPLY_ROPE = f"{ROPE_UTILS}:apply_rotary_pos_emb(t, freqs, config, cu_seqlens)"
PARAMETERS = ("t", "freqs", "config", "cu_seqlens", "mscale", "cp_group")


def without_fusion(config: TransformerConfig) -> TransformerConfig:
    """A copy, so that other calls keep the fused kernel."""
    unfused = copy.copy(config)
    unfused.apply_rope_fusion = False
    return unfused
