"""Accumulates four microbatches on one rank, scaled by 0.5 as experts at EP=DP=2 are."""

from __future__ import annotations

from types import ModuleType

import torch

from .._common import plain
from . import _sharded

RANKS = 1
RIGHT = 2

load = _sharded.load


def run(module: ModuleType) -> object:
    model, optimizer = _sharded.build(module, torch.optim.SGD)
    for group in model.param_and_grad_buffer.parameter_groups:
        group.main_grad_buffer.gradient_scaling_factor = 0.5
    return plain(_sharded.update(model, optimizer, microbatches=4))
