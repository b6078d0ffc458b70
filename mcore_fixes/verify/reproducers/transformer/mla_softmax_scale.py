"""Builds a multi-latent attention whose config has a scale, and reads the scale of its core."""

from __future__ import annotations

import torch

from megatron.core import transformer
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.spec_utils import build_module

from ....standins import transformer_engine as te_on_cpu
from .. import Absent, _models
from .._common import plain

RANKS = 1
RIGHT = 0.125

if not hasattr(transformer, "MLATransformerConfig"):
    raise Absent("This release has no multi-latent attention.")


class Core(torch.nn.Module):
    """Megatron's local attention does not take the arguments of a latent one."""

    def __init__(self, softmax_scale: float = 0, **unused: object) -> None:
        super().__init__()
        self.softmax_scale = softmax_scale


def run() -> object:
    te_on_cpu.name_missing_classes()
    sizes = ["q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"]
    config = _models.start(config_type=transformer.MLATransformerConfig, **dict.fromkeys(sizes, 2))
    vars(config).update(softmax_scale=0.125, rotary_scaling_factor=1)
    spec = get_gpt_layer_local_spec(multi_latent_attention=True).submodules.self_attention
    spec.submodules.core_attention = Core
    return plain(build_module(spec, config=config, layer_number=1).core_attention.softmax_scale)
