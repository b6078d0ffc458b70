"""Scatters three values into every second element of a tensor."""

from __future__ import annotations

import torch.distributed as dist

from .._common import on_device, plain

RANKS = 2
RIGHT = [1, 0, 2, 0, 3, 0]


def run() -> object:
    is_root = dist.get_rank() == 0
    whole = on_device([0] * 6)
    try:
        dist.scatter(whole[::2], [on_device([1, 2, 3])] * 2 if is_root else None)
    except ValueError as error:  # torch 2.16 and later on NCCL
        if "contiguous" not in str(error):
            raise
        return "ValueError"
    return None if is_root else plain(whole)
