"""The process behind a `Host`: loads one reproducer at a time, and runs it on request."""

from __future__ import annotations

import importlib
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from ..engine import hooks, states
from ..engine.log import describe
from . import cuda_on_cpu
from .launch import ABSENT, ERROR, VALUE, Result, launch
from .placement import PATIENCE, Seat
from .reproducers import Absent


def serve(connection: Connection, backend: str) -> None:
    if backend == "gloo":
        cuda_on_cpu.install()
    fix_id = project = ""
    while True:
        request, *details = connection.recv()
        if request == "load":
            fix_id, project = details
            connection.send([load(fix_id, project)])
        else:
            seats, deadline = details
            on_fake = getattr(reproducer(fix_id), "BACKEND", None) == "fake"
            meet = partial(take_seat, None if on_fake else backend)
            # Importing Transformer Engine starts CUDA, which does not survive a fork.
            method = "fork" if backend == "gloo" else "spawn"
            work = partial(run, fix_id, project)
            connection.send(launch(meet, work, seats, deadline, method))


def reproducer(fix_id: str) -> Any:
    fix = states.fixes[fix_id]
    return importlib.import_module(f"{__package__}.reproducers.{fix.area}.{fix.module_name}")


def load(fix_id: str, project: str) -> Result:
    try:
        module = reproducer(fix_id)
        if hasattr(module, "load"):
            module.load(project)
    except Absent as reason:
        return Result(ABSENT, str(reason))
    except Exception as error:
        traceback.print_exc()
        return Result(ERROR, f"importing {project} raised {describe(error)}")
    about = {
        "right": module.RIGHT,
        "ranks": module.RANKS,
        "backend": getattr(module, "BACKEND", None),
        "status": hooks.status()[fix_id],
    }
    return Result(VALUE, about)


def run(fix_id: str, project: str) -> Any:
    module = reproducer(fix_id)
    return module.run(module.load(project)) if hasattr(module, "load") else module.run()


def take_seat(backend: str | None, seat: Seat) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(seat.device)
    if backend is None:
        return
    if seat.address is None:
        store = dist.FileStore(seat.meeting, seat.size)
    else:
        store = dist.PrefixStore(seat.meeting, dist.TCPStore(*seat.address, timeout=PATIENCE))
    dist.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.size)
    dist.barrier()


if __name__ == "__main__":
    with suppress(EOFError, OSError):  # `verify` is gone
        serve(Connection(int(sys.argv[1])), sys.argv[2])
