"""Runs two microbatches through one of Megatron's linear layers, with its weight gradient fused."""

from __future__ import annotations

import torch

from megatron.core import tensor_parallel

from .. import _models
from .._common import on_device, plain
from . import _wrapping

RANKS = 2
RIGHT = 4


def run() -> object:
    config = _models.start()
    layer = tensor_parallel.ColumnParallelLinear(
        64, 64, config=config, init_method=torch.nn.init.ones_, bias=False
    )
    layer.gradient_accumulation_fusion = True  # FSDP's branch of it needs no apex
    model = _wrapping.wrap(config, layer, "no_shard")
    model.zero_grad_buffer()
    with model.no_sync():
        model(on_device([[[1] * 64]]).requires_grad_())[0].sum().backward()
    model(on_device([[[3] * 64]]).requires_grad_())[0].sum().backward()
    model.finish_grad_sync()
    [weight] = model.parameters()
    return plain(weight.grad.to_local()[0, 0])
