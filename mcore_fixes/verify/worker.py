"""The process behind a `Host`: loads one reproducer at a time, and runs it on request."""

from __future__ import annotations

import importlib
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from ..engine import registry, states
from ..engine.log import describe
from ..ranks.joining import join_process_group
from ..ranks.launch import ABSENT, ERROR, UNCHECKED, VALUE, Result, launch
from ..ranks.placement import Seat
from ..standins import cuda as cuda_on_cpu
from .host import Loaded
from .reproducers import Absent, Unchecked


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
            seats, deadline, method = details
            on_fake = getattr(reproducer(fix_id), "BACKEND", None) == "fake"
            meet = partial(_load_and_sit, fix_id, project, backend, on_fake)
            connection.send(launch(meet, partial(run, fix_id, project), seats, deadline, method))


def _load_and_sit(fix_id: str, project: str, backend: str, on_fake: bool, seat: Seat) -> None:
    if backend == "gloo":
        cuda_on_cpu.install()
    join_process_group(None if on_fake else backend, seat, partial(load, fix_id, project))


def reproducer(fix_id: str) -> Any:
    fix = registry.fixes()[fix_id]
    return importlib.import_module(f"{__package__}.reproducers.{fix.area}.{fix.module_name}")


def load(fix_id: str, project: str) -> Result:
    try:
        module = reproducer(fix_id)
        if hasattr(module, "load"):
            module.load(project)
    except Absent as reason:
        return Result(ABSENT, str(reason))
    except Unchecked as reason:
        return Result(UNCHECKED, str(reason))
    except Exception as error:
        traceback.print_exc()
        return Result(ERROR, f"importing {project} raised {describe(error)}")
    about = Loaded(
        right=module.RIGHT,
        ranks=module.RANKS,
        backend=getattr(module, "BACKEND", None),
        deadline=getattr(module, "DEADLINE", None),
        note=getattr(module, "NOTE", None),
        state=states.state_of(registry.records[fix_id]),
    )
    return Result(VALUE, about)


def run(fix_id: str, project: str) -> Any:
    module = reproducer(fix_id)
    return module.run(module.load(project)) if hasattr(module, "load") else module.run()


if __name__ == "__main__":
    with suppress(EOFError, OSError):  # `verify` is gone
        serve(Connection(int(sys.argv[1])), sys.argv[2])
