"""Trains four chunks y = w*x + 1 with the interleaved schedule on two ranks."""

from __future__ import annotations

import torch.distributed as dist

from .._common import on_device, plain
from .._pipeline import StageFunction, run_schedule

RANKS = 2
RIGHT = [206, 326, 446, 566]


def run() -> object:
    inputs = iter([1, 2, 3, 4])

    def chunk(w: int) -> StageFunction:
        weight = on_device(w).requires_grad_()
        return lambda x: weight * (on_device([[[next(inputs)]]]) if x is None else x) + 1

    chunks = [chunk(2 + dist.get_rank()), chunk(4 + dist.get_rank())]
    outputs = run_schedule(chunks, shape=(1, 1, 1), microbatches=4, forward_only=False)
    return [plain(output.sum()) for output in outputs] if outputs else None
