"""Takes Adam's first step at a learning rate of 1 under `fully_shard`."""

from __future__ import annotations

from types import ModuleType

import torch

from .._common import plain
from . import _sharded

RANKS = 1
RIGHT = 1

load = _sharded.load


def run(module: ModuleType) -> object:
    model, optimizer = _sharded.build(module, torch.optim.Adam)
    return plain(_sharded.update(model, optimizer, microbatches=1))
