"""The handle of a worker process, which imports the frameworks once and starts the ranks."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from typing import NamedTuple

from ..engine import settings
from ..engine.registry import State
from ..ranks.launch import ERROR, TIME_TO_MEET, Result
from ..ranks.placement import ON_GLOO, Placement, Seat

IMPORT_DEADLINE = 600.0  # seconds; NeMo without bytecode on a network disk is slow


# Kinds of result, besides those of `launch`, for a reproducer that does not load.
ABSENT = "absent"
UNCHECKED = "unchecked"


class Load(NamedTuple):
    """A request to a worker: import this fix's reproducer."""

    fix_id: str
    project: str


class Run(NamedTuple):
    """A request to a worker: run the reproducer that it loaded last."""

    seats: list[Seat]
    deadline: float
    start_method: str


class Loaded(NamedTuple):
    """What a worker says about a reproducer that it has loaded."""

    right: object
    ranks: int
    backend: str | None
    deadline: float | None
    note: str | None
    state: State  # of the fix, in the worker


class Host:
    def __init__(self, plugin: bool, placement: Placement, folder: str, verbose: bool) -> None:
        self._output = 2 if verbose else subprocess.DEVNULL  # 2 is our stderr
        self._placement = placement
        self._folder = folder
        # Compiling Megatron's fused functions would take longer than all the rest.
        self._environment = {**os.environ, **placement.environment, "TORCHDYNAMO_DISABLE": "1"}
        # With this and another working folder, it imports the very packages that we report on.
        self._environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        if not plugin:
            self._environment[settings.DISABLE] = "all"
        for kind in ("FLASH", "FUSED", "UNFUSED"):  # GPTModel asserts that they suit its config
            self._environment.pop(f"NVTE_{kind}_ATTN", None)
        if placement.backend == "gloo":
            self._environment.update(ON_GLOO)
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Host:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def start_loading(self, fix_id: str, project: str) -> None:
        if self._process is None:
            self._connection, worker_end = Pipe()
            watched, self._lifeline = Pipe(duplex=False)
            command = [sys.executable, "-m", f"{__package__}.worker"]
            self._process = subprocess.Popen(
                [*command, str(worker_end.fileno()), self._placement.backend],
                env=self._environment,
                cwd=self._folder,
                pass_fds=[worker_end.fileno(), watched.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # so that one signal reaches all that it has started
            )
            # However we end, our end of this pipe closes, and the kernel then sends SIGIO to the
            # worker and its ranks. That ends them even in the middle of an import.
            fcntl.fcntl(watched, fcntl.F_SETOWN, -self._process.pid)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
            watched.close()
            worker_end.close()
        self._send(Load(fix_id, project))

    def wait_until_loaded(self) -> Result:
        [result] = self._receive(IMPORT_DEADLINE)
        return result

    def start_running(self, size: int, deadline: float) -> None:
        seats = self._placement.seats(size, self._folder)
        self._send(Run(seats, deadline, self._placement.start_method))

    def wait_for_results(self, deadline: float) -> list[Result]:
        return self._receive(TIME_TO_MEET + deadline + IMPORT_DEADLINE)

    def _send(self, request: Load | Run) -> None:
        with suppress(OSError):  # `_receive` reports a worker that has died
            self._connection.send(request)

    def _receive(self, deadline: float) -> list[Result]:
        try:
            if self._connection.poll(deadline):
                results: list[Result] = self._connection.recv()
                return results
            problem = f"gave no answer in {deadline:g} s"
        except (EOFError, OSError):
            problem = "died. --verbose shows its output"
        self._stop()
        return [Result(ERROR, f"The process that imports the frameworks {problem}.")]

    def _stop(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._lifeline.close()
            self._process = None
