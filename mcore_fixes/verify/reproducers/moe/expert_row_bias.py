"""Finalizes the gradients of two ranks' experts, whose biases have gradients of 1 and 10."""

from __future__ import annotations

import torch.distributed as dist

from megatron.core.distributed import finalize_model_grads

from .._common import first_wrong, plain
from . import _layers

RANKS = 2
RIGHT = 1
NOTE = _layers.NOTE


def run() -> object:
    seen = []
    for layer, model in _layers.row_layers(_layers.start(ep=2), bias=True):
        [bias] = [p for name, p in layer.named_parameters() if "bias" in name]
        bias.main_grad.fill_(10 ** dist.get_rank())
        finalize_model_grads([model])
        seen.append(plain(bias.main_grad.sum()))
    return first_wrong(seen, RIGHT) if dist.get_rank() == 0 else None
