"""Accumulates two microbatches of bf16 gradients, which are sharded."""

from __future__ import annotations

from types import ModuleType

import torch

from . import _accumulating, _sharded

RANKS = 2
RIGHT = _accumulating.RIGHT

load = _sharded.load


def run(module: ModuleType) -> object:
    return _accumulating.sum_of_two_means(module, "optim_grads_params", torch.bfloat16)
