"""Gives both ranks the gradient 3, 4 under no_shard, and takes the optimizer's norm."""

from __future__ import annotations

import torch

from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from .. import _models
from .._common import on_device, plain
from . import _wrapping

RANKS = 2
RIGHT = 5


def run() -> object:
    model = _wrapping.wrap(_models.start(), torch.nn.Linear(2, 1, bias=False), "no_shard")
    settings = OptimizerConfig(lr=0, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(settings, [model])
    model(on_device([3, 4])).sum().backward()
    model.finish_grad_sync()
    return plain(float(optimizer.get_grad_norm()))
