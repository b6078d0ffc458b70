"""Saving a distributed checkpoint from a reproducer, quickly and on any tested torch."""

from __future__ import annotations

import importlib
import inspect
import multiprocessing
from functools import partial
from typing import Any

from torch.distributed.checkpoint import filesystem as torch_writer

from .... import projects
from ....fixes.checkpoint.checkpoint_writer_hang.dead_writers import WRITER


def prepare() -> None:
    if not projects.has_module(WRITER):
        return
    writer: Any = importlib.import_module(WRITER)
    # Spawned, as Megatron would have it, this process takes longer to start than all the rest.
    writer._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    source = inspect.getsource(writer)  # which may be older than this torch
    if hasattr(torch_writer, "SerializationFormat") and "serialization_format" not in source:
        as_before = torch_writer.SerializationFormat.TORCH_SAVE
        writer._write_item = partial(writer._write_item, serialization_format=as_before)
    if hasattr(torch_writer, "_StorageWriterTransforms") and "transforms" not in source:
        writer._write_item = partial(writer._write_item, torch_writer._StorageWriterTransforms())
