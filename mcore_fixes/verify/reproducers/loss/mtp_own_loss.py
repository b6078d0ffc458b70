"""Computes an MTP head's loss as verl and ms-swift do, with unequal counts on two CP ranks."""

from __future__ import annotations

import torch.distributed as dist

from .. import _models, _mtp
from .._common import on_device

RANKS = 2
RIGHT = 2

mtp = _mtp.load_module("cp_group")


def run() -> object:
    _models.start(cp=2)
    weight = on_device(1).requires_grad_()
    values, mask = map(on_device, [([8, 9, 9], [1, 0, 0]), ([0, 0, 0], [1, 1, 1])][dist.get_rank()])
    loss = 1.0 * (mask * (weight * values)) / mask.sum()
    mtp.MTPLossAutoScaler.apply(0 * weight, loss).backward()
    assert weight.grad is not None
    return _models.mean_over_ranks(weight.grad)
