"""Accumulates two microbatches under the "optim" strategy, with a sync after each."""

from __future__ import annotations

from types import ModuleType

import torch

from . import _accumulating, _sharded

RANKS = 2
RIGHT = _accumulating.RIGHT

load = _sharded.load


def run(module: ModuleType) -> object:
    return _accumulating.sum_of_two_means(module, "optim", torch.float32)
