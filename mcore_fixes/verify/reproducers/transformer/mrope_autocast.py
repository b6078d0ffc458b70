"""Reads the angle of the first channel, which is the position itself, under bf16 autocast."""

from __future__ import annotations

import torch

from megatron.core.models.common.embeddings import rotary_pos_embedding

from .. import Absent, _models
from .._common import on_device, plain

if not hasattr(rotary_pos_embedding, "MultimodalRotaryEmbedding"):
    raise Absent("This release has no multimodal RoPE.")

RANKS = 1
RIGHT = 1001


def run() -> object:
    _models.start()
    embedding = rotary_pos_embedding.MultimodalRotaryEmbedding(6, 1.0)
    with torch.autocast("cuda", torch.bfloat16):
        return plain(embedding(on_device([[[1001]]] * 3), [1, 1, 1]).flatten()[0])
