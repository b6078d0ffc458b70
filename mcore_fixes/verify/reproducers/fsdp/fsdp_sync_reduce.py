"""Reduces one microbatch without overlap: once after the backward pass, and once within it."""

from __future__ import annotations

from types import ModuleType

import torch

from . import _accumulating, _sharded

RANKS = 2
RIGHT = [2, 2]

load = _sharded.load


def run(module: ModuleType) -> object:
    return [
        _accumulating.first_gradient(
            module,
            torch.bfloat16,
            microbatches=1,
            zero_dp_strategy=strategy,
            overlap_grad_reduce=False,
            sync_model_each_microbatch=within_backward,
        )
        for strategy, within_backward in [("no_shard", False), ("optim", True)]
    ]
