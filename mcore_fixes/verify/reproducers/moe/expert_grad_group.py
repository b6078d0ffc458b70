"""Reduces the gradient of an expert layer that two tensor-parallel ranks each hold whole."""

from __future__ import annotations

import torch.distributed as dist

from .._common import first_wrong, plain
from . import _layers

RANKS = 2
RIGHT = 11
NOTE = _layers.NOTE


def run() -> object:
    seen = []
    for layer, model in _layers.row_layers(_layers.start(ep=1), bias=False):
        [weight] = layer.parameters()
        weight.main_grad.fill_(10 ** dist.get_rank())
        model.finish_grad_sync()
        seen.append(plain(weight.main_grad.sum()))
    return first_wrong(seen, RIGHT)
