"""Megatron joins a queue that each writer process has to serve, and a dead one never does.

For that one call, and in that module alone, we give it queues that also watch the writers.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import TYPE_CHECKING, Any

from ....engine.gate import never_raises, should_fix
from ....fix import Function
from ..._calls import replacing_attribute

if TYPE_CHECKING:
    from multiprocessing import Process

ID = "checkpoint-writer-hang"
STRATEGIES = "megatron.core.dist_checkpointing.strategies"
WRITER = f"{STRATEGIES}.filesystem_async"
MESSAGE = (
    "A process that writes the checkpoint has died, and the save would wait for it forever. The "
    "fix makes the save raise."
)
POLL_SECONDS = 0.5


class WriterDied(Exception):
    pass


class WatchingMultiprocessing:
    """Stands for the `multiprocessing` module, and for the context that it gives."""

    def __init__(self, real: Any) -> None:
        self.real = real
        self.writers: list[Process] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def get_context(self, method: str) -> object:
        context = self.real.get_context(method)
        return WatchingMultiprocessing(context) if method == "fork" else context

    def Process(self, *args: Any, **kwargs: Any) -> Process:
        self.writers.append(self.real.Process(*args, **kwargs))
        return self.writers[-1]

    def JoinableQueue(self) -> object:
        queue = self.real.JoinableQueue()
        queue.join = functools.partial(self._wait_unless_a_writer_dies, queue.join)
        return queue

    def Queue(self) -> object:
        queue = self.real.Queue()
        queue.get = functools.partial(self._wait_unless_a_writer_dies, queue.get)
        return queue

    def _wait_unless_a_writer_dies(self, wait: Function, *args: Any, **kwargs: Any) -> object:
        from concurrent import futures

        outcome: futures.Future[object] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(wait(*args, **kwargs))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # an executor's would block the exit
        while not futures.wait([outcome], POLL_SECONDS).done:
            exit_codes = [writer.exitcode for writer in self.writers if writer.exitcode]
            if exit_codes and should_fix(ID, MESSAGE):
                for writer in self.writers:
                    writer.kill()
                raise WriterDied(f"a writer ended with exit code {exit_codes[0]}")
        return outcome.result()


def write_and_watch(write: Function, *args: Any, **kwargs: Any) -> None:
    """It is pickled by name, which also brings the plugin into a spawned checkpoint worker."""
    module = sys.modules[WRITER]
    try:
        with replacing_attribute(module, "mp", WatchingMultiprocessing(module.mp)):
            write(*args, **kwargs)
    except WriterDied as error:
        results_queue = args[-1]
        advice = "Look for the writer's traceback, or for the host running out of memory."
        results_queue.put(RuntimeError(f"{ID}: {error}. The checkpoint is incomplete. {advice}"))


def wrap(original: Function) -> Function:
    def get_save_function_and_args(*args: Any, **kwargs: Any) -> Any:
        plan = original(*args, **kwargs)
        if not _forks_writers(plan):
            return plan
        write, *others = plan
        return (functools.partial(write_and_watch, write), *others)

    return get_save_function_and_args


@never_raises(ID)
def _forks_writers(plan: tuple[object, ...]) -> bool:
    write, *_ = plan
    function = write.func if isinstance(write, functools.partial) else write
    return getattr(function, "__name__", "") == "write_preloaded_data_multiproc"
