"""Running a function on several ranks, under a deadline, leaving no process behind."""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import Connection, wait
from typing import Any, Callable, NamedTuple, Sequence

from ..engine.log import describe

VALUE = "value"
ERROR = "error"  # an exception, or a failure before the ranks had met
CRASH = "crash"
HANG = "hang"
ABSENT = "absent"
UNCHECKED = "unchecked"

TIME_TO_MEET = 600.0  # seconds; a spawned rank first imports the frameworks, which can be slow
PR_SET_PDEATHSIG = 1
GRACE = 2.0  # seconds that the other ranks get to report once one has failed


class Result(NamedTuple):
    kind: str
    content: Any


def launch(
    meet: Callable[[Any], None],
    work: Callable[[], Any],
    ranks: Sequence[Any],
    deadline: float,
    start_method: str = "fork",
    time_to_meet: float = TIME_TO_MEET,
) -> list[Result]:
    """Call `meet(rank)` and then `work()` in a new process for each of `ranks`.

    The deadline is for the work, and runs from when all have met.
    """
    context: Any = multiprocessing.get_context(start_method)
    processes: dict[Any, Any] = {}
    results: dict[Any, Result] = {}
    met = set()
    gc.freeze()  # or each forked rank's first collection copies all of the frameworks' memory
    try:
        for rank in ranks:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_rank, args=(meet, work, rank, writer))
            process.start()
            processes[reader] = process
            writer.close()
        end = time.monotonic() + time_to_meet
        while len(results) < len(processes):
            open_ = [reader for reader in processes if reader not in results]
            ready: list[Any] = wait(open_, end - time.monotonic())
            if not ready:
                break
            for reader in ready:
                result = _receive(reader, processes[reader], has_met=reader in met)
                if result is None:
                    met.add(reader)
                    if len(met) == len(processes):
                        failed = any(each.kind != VALUE for each in results.values())
                        end = end if failed else time.monotonic() + deadline
                    continue
                results[reader] = result
                if result.kind != VALUE:
                    end = min(end, time.monotonic() + GRACE)
    finally:
        gc.unfreeze()
        for process in processes.values():
            process.kill()
            process.join()

    if any(result.kind != VALUE for result in results.values()):
        return [results.get(reader, Result(VALUE, None)) for reader in processes]
    hung = Result(HANG, f"hangs (stopped after {deadline:g} s)")
    unmet = Result(ERROR, f"the ranks did not meet within {time_to_meet:g} s")
    return [
        results.get(reader, hung if len(met) == len(processes) else unmet) for reader in processes
    ]


def _receive(reader: Connection, process: Any, has_met: bool) -> Result | None:
    try:
        result: Result | None = reader.recv()
        return result
    except EOFError:
        process.join()
        code = process.exitcode
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return Result(CRASH if has_met else ERROR, f"crashes ({how})")


def _rank(meet: Callable[[Any], None], work: Callable[[], Any], rank: Any, out: Connection) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # some faults abort, and leave no core
    parent = os.getppid()
    # What a rank forks, such as a checkpoint's writers, ends with it even if it is killed.
    prctl = ctypes.CDLL(None).prctl
    os.register_at_fork(after_in_child=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL))
    try:
        meet(rank)
        out.send(None)
        try:
            value = work()
        finally:
            for child in multiprocessing.active_children():  # as a checkpoint's manager
                child.kill()
        out.send(Result(VALUE, value))
    except Exception as error:
        traceback.print_exc()
        out.send(Result(ERROR, describe(error)))
    # A peer may still be reading what this rank sent, so stay until the launcher ends us all.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
