"""Saves a host tensor through the persistent worker, and changes it before the worker writes."""

from __future__ import annotations

import importlib.util
import multiprocessing
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from megatron.core import dist_checkpointing

from .... import projects
from ....fix import Function
from ....fixes.checkpoint.async_save_host_tensors import ASYNC_UTILS
from ....fixes.checkpoint.checkpoint_writer_hang.dead_writers import STRATEGIES, WRITER
from .. import Absent
from .._common import parameters_of, plain
from . import _saving

RANKS = 1
RIGHT = 1

NVRX = "nvidia_resiliency_ext.checkpointing.async_ckpt"
has_own_writer = projects.has_module(WRITER)
if not has_own_writer and not projects.has_module(f"{STRATEGIES}.nvrx"):
    raise Absent("This release has no asynchronous writer.")
if not has_own_writer and importlib.util.find_spec("nvidia_resiliency_ext") is None:
    raise Absent("This release saves asynchronously only with nvidia-resiliency-ext.")
uses_nvrx = getattr(importlib.import_module(f"{STRATEGIES}.torch"), "HAVE_NVRX", False)
async_utils = importlib.import_module(f"{NVRX}.core" if uses_nvrx else ASYNC_UTILS)
if not hasattr(async_utils, "PersistentAsyncCaller"):
    raise Absent("This release has no persistent worker.")


def _write_once_there_is(signal: Path, write: Function, *args: Any, **kwargs: Any) -> None:
    while not signal.exists():
        time.sleep(0.01)
    write(*args, **kwargs)


def run() -> object:
    _saving.prepare()
    forking = multiprocessing.get_context("fork")
    if uses_nvrx:
        nvrx_writer: Any = importlib.import_module(f"{NVRX}.filesystem_async")
        nvrx_writer._results_queue = forking.Manager().Queue()
    if not torch.cuda.is_available():  # the worker uses CUDA, which does not survive a fork
        mock.patch.object(async_utils.mp, "get_context", return_value=forking).start()
        torch.cuda.device_count = lambda: 1
        torch.cuda.set_device = lambda device: None
    with tempfile.TemporaryDirectory() as folder:
        return _save_and_load(Path(folder))


def _save_and_load(folder: Path) -> object:
    value = torch.ones(1, device="cpu")
    state = {"value": dist_checkpointing.ShardedTensor.from_rank_offsets("value", value)}
    has_choice = "async_strategy" in parameters_of(dist_checkpointing.save, "save")
    strategy = {"async_strategy": "mcore"} if has_choice and not uses_nvrx else {}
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
