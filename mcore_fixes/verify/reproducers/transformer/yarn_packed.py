"""Reads the positions back from the table that a GPTModel with YaRN hands to its attention."""

from __future__ import annotations

import torch
import torch.distributed as dist

from megatron.core.models.gpt import GPTModel, gpt_layer_specs, gpt_model

from .. import Absent, _models
from .._common import on_device, plain

RANKS = 2
RIGHT = [0, 1, 2, 3]
YARN = {
    "rotary_scaling_factor": 1.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "correction_range_round_to_int": True,
}

if not hasattr(gpt_model, "YarnRotaryEmbedding"):
    raise Absent("This release's GPTModel has no YaRN.")


def run() -> object:
    from megatron.core.packed_seq_params import PackedSeqParams

    config = _models.start(cp=2)
    vars(config).update({f"yarn_{name}": value for name, value in YARN.items()})
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = torch.nn.Identity
    model = GPTModel(config, spec, 8, 8, position_embedding_type="yarn").cuda()
    bounds, tokens = on_device([0, 4, 8]).int(), on_device([[0] * 4]).long()
    packing = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=4, max_seqlen_kv=4)
    _, table, *_ = model._preprocess(tokens, tokens, packed_seq_params=packing)
    return None if dist.get_rank() else plain(table[:, 0, 0, 0])  # which turns by 1 a position
