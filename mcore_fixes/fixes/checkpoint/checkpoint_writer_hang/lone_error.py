"""Up to 0.14 a failed write raises on its own rank only. One all-reduce tells the other ranks."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ....engine import unwrapping
from ....engine.gate import is_on, never_raises
from ....fix import Function
from ..._calls import replacing_attribute
from .dead_writers import ID, WRITER

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync

RETRIEVE = "retrieve_write_results"


def wrap(original: Function) -> Function:
    def save_state_dict_async_finalize(
        storage_writer: FileSystemWriterAsync,
        global_metadata: object,
        dist_wrapper: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not (_raises_on_one_rank(storage_writer) and is_on(ID)):
            return original(storage_writer, global_metadata, dist_wrapper, *args, **kwargs)
        results = _retrieve_or_raise_everywhere(storage_writer, dist_wrapper.group)
        with replacing_attribute(storage_writer, RETRIEVE, lambda: results):
            return original(storage_writer, global_metadata, dist_wrapper, *args, **kwargs)

    return save_state_dict_async_finalize


@never_raises(ID)
def _raises_on_one_rank(writer: object) -> bool:
    """Probes upstream's own method with a write that has no results. Later it returns the error."""
    writer_class = sys.modules[WRITER].FileSystemWriterAsync
    retrieve = unwrapping.look_beneath(getattr(writer_class, RETRIEVE), RETRIEVE, writer_class)
    if not isinstance(writer, writer_class) or not unwrapping.is_from_upstream(retrieve):
        return False
    try:
        retrieve(SimpleNamespace(write_buckets=[0], results_queue=None))
    except RuntimeError:
        return True
    return False


def _retrieve_or_raise_everywhere(writer: FileSystemWriterAsync, group: ProcessGroup) -> object:
    import torch

    failures = torch.zeros((), device=torch.cuda.current_device())
    try:
        results = writer.retrieve_write_results()
    except RuntimeError:
        torch.distributed.all_reduce(failures + 1, group=group)
        raise
    torch.distributed.all_reduce(failures, group=group)
    if failures:
        raise RuntimeError(f"{ID}: the checkpoint is incomplete. See the error of another rank.")
    return results
