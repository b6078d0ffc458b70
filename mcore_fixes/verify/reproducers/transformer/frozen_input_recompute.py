"""Counts the layers of a recomputed block that get a gradient, when its input needs none."""

from __future__ import annotations

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.transformer_block import TransformerBlock

from .. import _models, _transformer_engine
from .._common import on_device

RANKS = 1
RIGHT = "2 layers train"


def run() -> object:
    config = _models.start(
        recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
    )
    block = TransformerBlock(config, get_gpt_layer_local_spec())
    block = _transformer_engine.with_torch_norms(block).cuda()
    block(on_device([[[1, 2, 4, 8]]]), on_device([[[[0]]]]).bool()).square().sum().backward()
    trained = [layer for layer in block.layers if layer.mlp.linear_fc1.weight.grad is not None]
    return f"{len(trained)} layers train"
