"""Compares the gradient of the rotary key's projection with the sum over both ranks' heads."""

from __future__ import annotations

import importlib

import torch.distributed as dist

from megatron.core import transformer
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import build_module

from .... import projects
from ....standins import transformer_engine as te_on_cpu
from .. import Absent, _models
from .._common import on_device, plain

RANKS = 2
RIGHT = 1
MLA = "megatron.core.transformer.multi_latent_attention"

if not projects.has_module(MLA) or not hasattr(
    importlib.import_module(MLA), "gather_from_tensor_model_parallel_region"
):
    raise Absent("This release has no multi-latent attention at TP>1.")


def run() -> object:
    te_on_cpu.name_missing_classes()
    sizes = ["q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"]
    config = _models.start(
        tp=2,
        config_type=transformer.MLATransformerConfig,
        rope_type="rope",
        **dict.fromkeys(sizes, 2),
    )
    spec = get_gpt_layer_local_spec(multi_latent_attention=True).submodules.self_attention
    spec.submodules.core_attention = IdentityOp
    attention = build_module(spec, config=config, layer_number=1).cuda()
    _, key, *_ = attention.get_query_key_value_tensors(on_device([[[1, 1, 1, 1]]]))
    key[..., 2:].sum().backward()  # the first token is not rotated, and each rank has one head
    # The second rank holds the rows that make the rotary key.
    return plain(attention.linear_kv_down_proj.weight.grad.mean() / 2) if dist.get_rank() else None
