"""Rotates a packed row by a GPTModel's mRoPE table, and reads each token's position back."""

from __future__ import annotations

import inspect

import torch
import torch.distributed as dist

from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

from .. import Absent, _models
from .._common import on_device, plain

RANKS = 2
POSITIONS = [0, 1, 2, 3, 0, 1, 1, 2]
RIGHT = [0, 3, 0, 2]
ANGLE = 0.1  # from one position to the next

if not hasattr(TransformerConfig, "mrope_section"):
    raise Absent("This release has no mRoPE.")


def run() -> object:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import attention

    can_cut = hasattr(GPTModel, "_preprocess")  # before that, mRoPE raises at CP>1
    config = _models.start(cp=2 if can_cut else 1, kv_channels=6, mrope_section=[1, 1, 1])
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = torch.nn.Identity
    model = GPTModel(config, spec, 8, 8, position_embedding_type="mrope").cuda()
    positions = on_device([[POSITIONS if can_cut else RIGHT]] * 3) * ANGLE
    cu_seqlens = on_device([0, 4, 8] if can_cut else [0, 2, 4]).int()
    if can_cut:
        packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=cu_seqlens)
        tokens = on_device([[0] * 4]).long()
        _, table, *_ = model._preprocess(tokens, positions, packed_seq_params=packing)
    else:
        table = model.rotary_pos_emb(positions, config.mrope_section)
    t = on_device([[[1, 0, 0, 0, 0, 0]]] * 4)
    apply = attention.apply_rotary_pos_emb
    longest = {"max_seqlen": 8} if "max_seqlen" in inspect.signature(apply).parameters else {}
    rotated = apply(t, table, config=config, cu_seqlens=cu_seqlens, **longest)
    found = torch.atan2(rotated[:, 0, 3], rotated[:, 0, 0]) / ANGLE
    dist.broadcast(found, 0)
    return plain(found)
