"""If a process that writes a checkpoint dies, the save waits for it forever.

Megatron joins a queue that each writer has to serve. For that one call, and in that module alone,
we give it queues that also watch the writers, and report a death as it reports a failed write.
Releases in which such a report raises on one rank only get an all-reduce that tells the others.
"""

from __future__ import annotations

import functools
import sys
import threading
from types import SimpleNamespace
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import replacing_attribute

ID = "checkpoint-writer-hang"
STRATEGIES = "megatron.core.dist_checkpointing.strategies"
WRITER = f"{STRATEGIES}.filesystem_async"
POLL = 0.5  # seconds


class WriterDied(Exception):
    pass


class Watched:
    """Stands for `multiprocessing`, and for the context that it gives."""

    def __init__(self, real: Any) -> None:
        self.real = real
        self.writers: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def get_context(self, method: str) -> Any:
        context = self.real.get_context(method)
        return Watched(context) if method == "fork" else context

    def Process(self, *args: Any, **kwargs: Any) -> Any:
        self.writers.append(self.real.Process(*args, **kwargs))
        return self.writers[-1]

    def JoinableQueue(self) -> Any:
        return self._watching(self.real.JoinableQueue(), "join")

    def Queue(self) -> Any:
        return self._watching(self.real.Queue(), "get")

    def _watching(self, queue: Any, method: str) -> Any:
        setattr(queue, method, functools.partial(self._wait, getattr(queue, method)))
        return queue

    def _wait(self, call: Function, *args: Any, **kwargs: Any) -> Any:
        from concurrent import futures

        outcome: futures.Future[Any] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(call(*args, **kwargs))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # an executor's would block the exit
        while not futures.wait([outcome], POLL).done:
            codes = [writer.exitcode for writer in self.writers if writer.exitcode]
            if codes and acts(ID, "a checkpoint writer died, and the save hung; made it raise"):
                for writer in self.writers:
                    writer.kill()
                raise WriterDied(f"a writer ended with exit code {codes[0]}")
        return outcome.result()


def supervised(write: Function, *args: Any, **kwargs: Any) -> None:
    """Pickled by its name, it also brings the plugin into a spawned checkpoint worker."""
    module = sys.modules[WRITER]
    try:
        with replacing_attribute(module, "mp", Watched(module.mp)):
            write(*args, **kwargs)
    except WriterDied as error:
        advice = "The checkpoint is incomplete. See the writer's traceback, or the host's memory"
        args[-1].put(RuntimeError(f"{ID}: {error}. {advice}."))


def wrap_plan(original: Function) -> Function:
    def get_save_function_and_args(*args: Any, **kwargs: Any) -> Any:
        plan = original(*args, **kwargs)
        return (functools.partial(supervised, plan[0]), *plan[1:]) if _forks(plan) else plan

    return get_save_function_and_args


@inspection(ID)
def _forks(plan: Any) -> bool:
    write = getattr(plan[0], "func", plan[0])
    return getattr(write, "__name__", "") == "write_preloaded_data_multiproc"


def wrap_finalize(original: Function) -> Function:
    def finalize(
        storage_writer: Any, global_metadata: Any, dist_wrapper: Any, *more: Any, **kw: Any
    ) -> Any:
        if not (_raises_alone(storage_writer) and acts(ID, None)):
            return original(storage_writer, global_metadata, dist_wrapper, *more, **kw)
        results = _results_or_error_everywhere(storage_writer, dist_wrapper.group)
        with replacing_attribute(storage_writer, "retrieve_write_results", lambda: results):
            return original(storage_writer, global_metadata, dist_wrapper, *more, **kw)

    return finalize


@inspection(ID)
def _raises_alone(writer: Any) -> bool:
    """Later releases return the error, and pass it round."""
    try:
        type(writer).retrieve_write_results(SimpleNamespace(write_buckets=[0], results_queue=None))
    except RuntimeError:
        return True
    return False


def _results_or_error_everywhere(writer: Any, group: Any) -> Any:
    import torch

    failed = torch.zeros((), device=torch.cuda.current_device())
    try:
        results = writer.retrieve_write_results()
    except RuntimeError:
        torch.distributed.all_reduce(failed + 1, group=group)
        raise
    torch.distributed.all_reduce(failed, group=group)
    if failed:
        raise RuntimeError(f"{ID}: the checkpoint is incomplete. See the error of another rank.")
    return results


FIX = Fix(
    id=ID,
    damage=Damage.HANG,
    symptom="Saving a checkpoint hangs forever if a writer is killed, or psutil is missing",
    example="When a writer process dies before it reports, the save hangs. It should raise.",
    checkpoints="The checkpoint that was being written when the job hung is incomplete. "
    "Earlier ones are sound.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.17")},
    triggers=[
        When(
            "save and ckpt_format == 'torch_dist'",
            only_if="a writer process is killed, or psutil is missing",
        )
    ],
    targets=[
        Target(wrap_plan, f"{WRITER}:FileSystemWriterAsync.get_save_function_and_args(self)"),
        Target(
            wrap_finalize,
            f"{STRATEGIES}.state_dict_saver:save_state_dict_async_finalize"
            "(storage_writer, global_metadata, dist_wrapper)",
            innermost=True,
        ),
    ],
)
