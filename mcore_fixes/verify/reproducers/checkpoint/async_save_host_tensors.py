"""Saves a host tensor through the persistent worker, and changes it before the worker writes."""

from __future__ import annotations

import importlib
import inspect
import multiprocessing
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.distributed.checkpoint import filesystem as torch_writer

from megatron.core import dist_checkpointing

from .... import projects
from ....fix import Function
from ....fixes.checkpoint.async_save_host_tensors import ASYNC_UTILS
from ....fixes.checkpoint.checkpoint_writer_hang.dead_writers import STRATEGIES, WRITER
from .. import Absent
from .._common import parameters_of, plain

RANKS = 1
RIGHT = 1

if not projects.has_module(WRITER):
    raise Absent("This release has no writer of its own.")
async_utils, writer = importlib.import_module(ASYNC_UTILS), importlib.import_module(WRITER)
if not hasattr(async_utils, "PersistentAsyncCaller"):
    raise Absent("This release has no persistent worker.")
importlib.import_module(f"{STRATEGIES}.state_dict_saver")
if "serialization_format" not in inspect.getsource(writer) and hasattr(
    torch_writer, "SerializationFormat"
):  # a later torch than this release knows
    writer._write_item = partial(
        writer._write_item, serialization_format=torch_writer.SerializationFormat.TORCH_SAVE
    )


def _write_once_there_is(signal: Path, write: Function, *args: Any, **kwargs: Any) -> None:
    while not signal.exists():
        time.sleep(0.01)
    write(*args, **kwargs)


def run() -> object:
    # Spawned, these two processes would each take longer to start than all the rest.
    forking = multiprocessing.get_context("fork")
    writer._results_queue = forking.Manager().Queue()
    with mock.patch.object(async_utils.mp, "get_context", return_value=forking):
        if not torch.cuda.is_available():
            torch.cuda.device_count = lambda: 1
        with tempfile.TemporaryDirectory() as folder:
            return _save_and_load(Path(folder))


def _save_and_load(folder: Path) -> object:
    value = torch.ones(1, device="cpu")
    state = {"value": dist_checkpointing.ShardedTensor.from_rank_offsets("value", value)}
    has_choice = "async_strategy" in parameters_of(dist_checkpointing.save, "save")
    strategy = {"async_strategy": "mcore"} if has_choice else {}
    request = dist_checkpointing.save(state, str(folder), async_sharded_save=True, **strategy)
    slow = partial(_write_once_there_is, folder / "changed", request.async_fn)
    calls = async_utils.AsyncCallsQueue(persistent=True)
    calls.schedule_async_request(request._replace(async_fn=slow))
    value.add_(1)
    (folder / "changed").touch()
    calls.maybe_finalize_async_calls(blocking=True)
    calls.close()
    state = {"value": dist_checkpointing.ShardedTensor.from_rank_offsets("value", value)}
    loaded: Any = dist_checkpointing.load(state, str(folder))
    return plain(loaded["value"][0])
