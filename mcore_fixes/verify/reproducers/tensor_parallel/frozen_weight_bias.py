"""Runs the backward pass of a linear layer with a frozen weight and a trainable bias."""

from __future__ import annotations

import torch

from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel

from .._common import on_device, plain

RANKS = 1
RIGHT = [3, 3]


def run() -> object:
    parallel_state.initialize_model_parallel()
    config = ModelParallelConfig(use_cpu_initialization=True)
    layer = tensor_parallel.ColumnParallelLinear(
        4, 2, config=config, init_method=torch.nn.init.ones_
    )
    layer.cuda().weight.requires_grad = False
    layer(on_device(1).repeat(3, 1, 4))[0].sum().backward()
    return "no gradient" if layer.bias.grad is None else plain(layer.bias.grad)
