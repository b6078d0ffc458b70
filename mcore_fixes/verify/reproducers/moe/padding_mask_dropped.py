"""Runs a padded row through a chunked MLP, or on releases without that through MTP."""

from __future__ import annotations

from typing import Any

import torch

from megatron.core.transformer import TransformerConfig

from . import _model

_model.require_padding_mask()

RANKS = 1
RIGHT = "told of padding"


def run() -> object:
    has_chunks = hasattr(TransformerConfig, "mlp_chunks_for_training")
    model = _model.build(**{"mlp_chunks_for_training" if has_chunks else "mtp_num_layers": 2})
    masks: list[Any] = []
    for name, module in model.named_modules():
        if name.endswith(".router"):
            module.register_forward_pre_hook(lambda router, inputs: masks.append(inputs[1]))
    _model.run(model, padding_mask=torch.arange(8).cuda()[None] >= 3)
    return "not told of padding" if any(mask is None for mask in masks) else RIGHT
