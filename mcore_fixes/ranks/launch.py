"""Running a function on several ranks, under a deadline, leaving no process behind."""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import os
import resource
import signal
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

from ..engine.log import describe

VALUE = "value"
ERROR = "error"  # an exception, or a failure before the ranks had met
CRASH = "crash"
HANG = "hang"

HAS_MET = "has met"  # a rank's first message
TIME_TO_MEET = 600.0  # seconds; a spawned rank first imports the frameworks, which can be slow
GRACE = 2.0  # seconds that the other ranks get to report once one has failed
PR_SET_PDEATHSIG = 1

AnySeat = TypeVar("AnySeat")


class Result(NamedTuple):
    kind: str
    content: Any  # what the work returned, or else what went wrong


@dataclass
class Rank:
    process: BaseProcess
    messages: Connection
    has_met: bool = False
    result: Result | None = None

    def has_failed(self) -> bool:
        return self.result is not None and self.result.kind != VALUE

    def receive(self) -> None:
        try:
            message = self.messages.recv()
        except EOFError:
            self.process.join()
            code = self.process.exitcode or 0
            how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            message = Result(CRASH if self.has_met else ERROR, f"crashes ({how})")
        if isinstance(message, Result):
            self.result = message
        else:
            self.has_met = True


def launch(
    meet: Callable[[AnySeat], None],
    work: Callable[[], object],
    seats: Sequence[AnySeat],
    deadline: float,
    start_method: str = "fork",
    time_to_meet: float = TIME_TO_MEET,
) -> list[Result]:
    """Call `meet(seat)` and then `work()` in a new process for each of `seats`.

    The deadline is for the work, and runs from when all have met. A rank that is still waiting
    for one that has failed gives the value None.
    """
    context: Any = multiprocessing.get_context(start_method)
    ranks = []
    gc.freeze()  # or each forked rank's first collection copies all of the frameworks' memory
    try:
        for seat in seats:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_run_rank, args=(meet, work, seat, writer))
            process.start()
            ranks.append(Rank(process, reader))
            writer.close()
        _collect_results(ranks, deadline, time_to_meet)
    finally:
        gc.unfreeze()
        for rank in ranks:
            rank.process.kill()
        for rank in ranks:
            rank.process.join()

    if any(rank.has_failed() for rank in ranks):
        silent = Result(VALUE, None)
    elif all(rank.has_met for rank in ranks):
        silent = Result(HANG, f"hangs (stopped after {deadline:g} s)")
    else:
        silent = Result(ERROR, f"the ranks did not meet within {time_to_meet:g} s")
    return [silent if rank.result is None else rank.result for rank in ranks]


def _collect_results(ranks: list[Rank], deadline: float, time_to_meet: float) -> None:
    end = time.monotonic() + time_to_meet
    is_working = False
    while any(rank.result is None for rank in ranks):
        expected = [rank.messages for rank in ranks if rank.result is None]
        ready = wait(expected, end - time.monotonic())
        if not ready:
            return
        for rank in ranks:
            if rank.messages in ready:
                rank.receive()
        if any(rank.has_failed() for rank in ranks):
            end = min(end, time.monotonic() + GRACE)
        elif not is_working and all(rank.has_met for rank in ranks):
            is_working = True
            end = time.monotonic() + deadline


def _run_rank(
    meet: Callable[[AnySeat], None], work: Callable[[], object], seat: AnySeat, out: Connection
) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # some bugs abort, and should leave no core
    parent = os.getppid()
    # What a rank forks, such as a checkpoint's writers, ends with it even if it is killed.
    prctl = ctypes.CDLL(None).prctl
    os.register_at_fork(after_in_child=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL))
    try:
        meet(seat)
        out.send(HAS_MET)
        try:
            value = work()
        finally:
            for child in multiprocessing.active_children():  # such as a checkpoint's manager
                child.kill()
        out.send(Result(VALUE, value))
    except Exception as error:
        traceback.print_exc()
        out.send(Result(ERROR, describe(error)))
    # A peer may still be reading what this rank sent, so stay until the launcher ends all ranks.
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
