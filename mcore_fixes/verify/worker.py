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

from .. import states
from . import cuda_on_cpu
from .launch import ABSENT, ERROR, VALUE, Result, describe, launch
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
            connection.send([_load(name, project)])
        else:
            seats, deadline = details
            on_fake = getattr(_reproducer(name), "BACKEND", None) == "fake"
            meet = partial(take_seat, None if on_fake else backend)
            # Importing Transformer Engine starts CUDA, which does not survive a fork.
            method = "fork" if backend == "gloo" else "spawn"
            work = partial(_run, name, project)
            connection.send(launch(meet, work, seats, deadline, method, lifeline=connection))


def _reproducer(name: str) -> Any:
    return importlib.import_module(f"{__package__}.reproducers.{name}")


def _load(name: str, project: str) -> Result:
    fix = next(fix for fix in states.fixes.values() if fix.module_name == name)
    try:
        reproducer = _reproducer(name)
        if hasattr(reproducer, "load"):
            reproducer.load(project)
    except Absent as reason:
        return Result(ABSENT, str(reason))
    except Exception as error:
        traceback.print_exc()
        return Result(ERROR, f"importing {project} raised {describe(error)}")
    about = {
        "right": reproducer.RIGHT,
        "ranks": reproducer.RANKS,
        "backend": getattr(reproducer, "BACKEND", None),
        "status": states.status()[fix.id],
    }
    return Result(VALUE, about)


def _run(name: str, project: str) -> Any:
    reproducer = _reproducer(name)
    return (
        reproducer.run(reproducer.load(project))
        if hasattr(reproducer, "load")
        else reproducer.run()
    )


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
