"""Takes the gradient norm of two ranks' experts, with a gradient in one parameter of each."""

from __future__ import annotations

import torch.distributed as dist

from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from .._common import first_wrong, plain
from . import _layers

RANKS = 2
RIGHT = 5
NOTE = _layers.NOTE


def run() -> object:
    seen = []
    for layer, model in _layers.row_layers(_layers.start(ep=2), bias=True):
        parameters = [p for p in layer.parameters() if not p.allreduce]
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0, clip_grad=100), [model])
        for parameter in parameters:
            model.zero_grad_buffer()
            parameter.main_grad.fill_(3 + dist.get_rank())
            _, grad_norm, _ = optimizer.step()
            seen.append(plain(float(grad_norm)))
    return first_wrong(seen, RIGHT)
