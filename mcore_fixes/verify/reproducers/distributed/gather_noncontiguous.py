"""Gathers a transposed tensor into a plain slot, then a plain one into a transposed slot."""

from __future__ import annotations

import torch.distributed as dist

from .._common import first_wrong, on_device, plain

RANKS = 2
RIGHT = [[1, 4], [2, 5], [3, 6]]


def run() -> object:
    view = on_device([[1, 2, 3], [4, 5, 6]]).t()
    is_root = dist.get_rank() == 0
    seen = []
    # The root's own slot is always right, and NCCL also gets a transposed slot wrong.
    for sent, slot in (view, view.contiguous()), (view.contiguous(), view):
        slots = [slot * 0, slot * 0] if is_root else None
        try:
            dist.gather(sent, slots)
        except ValueError:  # torch 2.9 and later on NCCL
            return "ValueError"
        if slots:
            seen.append(plain(slots[1]))
    return first_wrong(seen, RIGHT) if is_root else None
