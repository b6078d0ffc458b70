"""Takes Adam's first step at rate 1 under `fully_shard`."""

from __future__ import annotations

from typing import Any

import torch

from .._common import plain
from . import _sharded

RANKS = 1
RIGHT = 1

load = _sharded.load


def run(module: Any) -> Any:
    model, optimizer = _sharded.build(module, torch.optim.Adam)
    return plain(_sharded.update(model, optimizer, microbatches=1))
