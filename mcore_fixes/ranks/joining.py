"""What a rank does first: pick its GPU, import the frameworks and join the process group."""

from __future__ import annotations

import os
from typing import Callable

import torch
import torch.distributed as dist

from .placement import PATIENCE, Seat


def join_process_group(
    backend: str | None, seat: Seat, load_frameworks: Callable[[], object] | None = None
) -> None:
    """Without a `backend`, the rank makes its own process group later.

    The frameworks come first, because a slow import after the ranks have met would look like a
    hang.
    """
    prepare_process(seat)
    if load_frameworks:
        load_frameworks()
    if backend is not None:
        init_process_group(backend, seat)


def prepare_process(seat: Seat) -> None:
    os.environ.update(seat.environment)
    if torch.cuda.is_available():
        torch.cuda.set_device(seat.device)


def init_process_group(backend: str, seat: Seat) -> None:
    store: dist.Store
    if seat.address is None:
        store = dist.FileStore(seat.meeting, seat.size)
    else:
        store = dist.PrefixStore(seat.meeting, dist.TCPStore(*seat.address, timeout=PATIENCE))
    dist.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.size)
    dist.barrier(device_ids=[seat.device] if backend == "nccl" else None)
