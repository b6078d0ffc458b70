"""Gives each attention the largest logit that Transformer Engine would report, and clips."""

from __future__ import annotations

import importlib
from types import SimpleNamespace

import torch

from .._common import on_device, plain
from ..moe import _model

_model.require("qk_clip")

RANKS = 1
RIGHT = 0.25


def run() -> object:
    model = _model.build(mtp_num_layers=1, init_method=torch.nn.init.ones_)
    model.config.qk_clip = True
    attentions = [each for each in model.modules() if hasattr(each, "clip_qk")]
    for each, logit in zip(attentions, (400, 1600)):
        each.core_attention.current_max_attn_logits = on_device([logit] * 2)
    chunk = SimpleNamespace(module=SimpleNamespace(module=model))
    with torch.no_grad():
        importlib.import_module("megatron.core.optimizer.qk_clip").clip_qk([chunk])
    return plain(attentions[1].linear_qkv.weight[0, 0])
