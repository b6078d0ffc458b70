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

from .. import hooks, states
from ..log import describe
from . import cuda_on_cpu
from .launch import ABSENT, ERROR, VALUE, Result, launch
from .placement import PATIENCE, Seat
from .reproducers import Absent


def serve(connection: Connection, backend: str) -> None:
    if backend == "gloo":
        cuda_on_cpu.install()
    name = project = ""
    while True:
        request, *details = connection.recv()
        if request == "load":
            name, project = details
            connection.send([load(name, project)])
        else:
            seats, deadline = details
            on_fake = getattr(reproducer(name), "BACKEND", None) == "fake"
            meet = partial(take_seat, None if on_fake else backend)
            # Importing Transformer Engine starts CUDA, which does not survive a fork.
            method = "fork" if backend == "gloo" else "spawn"
            work = partial(run, name, project)
            connection.send(launch(meet, work, seats, deadline, method))


def reproducer(name: str) -> Any:
    return importlib.import_module(f"{__package__}.reproducers.{name}")


def load(name: str, project: str) -> Result:
    fix = next(fix for fix in states.fixes.values() if fix.module_name == name)
    try:
        module = reproducer(name)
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
        "status": hooks.status()[fix.id],
    }
    return Result(VALUE, about)


def run(name: str, project: str) -> Any:
    module = reproducer(name)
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
