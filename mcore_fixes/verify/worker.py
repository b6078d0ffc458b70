"""The process behind a `Host`: loads one reproducer at a time, and runs it on request."""

from __future__ import annotations

import importlib
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from types import ModuleType

from ..engine import registry, states
from ..engine.log import describe
from ..ranks.joining import init_process_group, prepare_process
from ..ranks.launch import ERROR, VALUE, Result, launch
from ..ranks.placement import Seat
from ..standins import cuda as cuda_on_cpu
from .host import ABSENT, UNCHECKED, Load, Loaded, Run
from .reproducers import Absent, Unchecked


def serve(connection: Connection, backend: str) -> None:
    if backend == "gloo":
        cuda_on_cpu.install()
    while True:
        request: Load | Run = connection.recv()
        if isinstance(request, Load):
            fix_id, project = request
            connection.send([load(fix_id, project)])
        else:
            meet = partial(_load_and_join, fix_id, project, backend)
            work = partial(run, fix_id, project)
            connection.send(
                launch(meet, work, request.seats, request.deadline, request.start_method)
            )


def _load_and_join(fix_id: str, project: str, backend: str, seat: Seat) -> None:
    if backend == "gloo":
        cuda_on_cpu.install()
    prepare_process(seat)
    load(fix_id, project)
    if getattr(reproducer(fix_id), "BACKEND", None) != "fake":
        init_process_group(backend, seat)


def reproducer(fix_id: str) -> ModuleType:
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
        return Result(ERROR, f"Importing {project} raised {describe(error)}")
    about = Loaded(
        right=module.RIGHT,
        ranks=module.RANKS,
        backend=getattr(module, "BACKEND", None),
        deadline=getattr(module, "DEADLINE", None),
        note=getattr(module, "NOTE", None),
        state=states.state_of(registry.records[fix_id]),
    )
    return Result(VALUE, about)


def run(fix_id: str, project: str) -> object:
    module = reproducer(fix_id)
    return module.run(module.load(project)) if hasattr(module, "load") else module.run()


if __name__ == "__main__":
    with suppress(EOFError, OSError):  # `verify` is gone
        serve(Connection(int(sys.argv[1])), sys.argv[2])
