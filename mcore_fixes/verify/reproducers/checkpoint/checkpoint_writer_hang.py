"""Saves a checkpoint whose writer ends before it reports, as it does without psutil."""

from __future__ import annotations

import importlib
import multiprocessing
import signal
import tempfile
from unittest import mock

import torch
from torch.distributed.checkpoint import CheckpointException

from megatron.core import dist_checkpointing

from .... import projects
from ....fixes.checkpoint.checkpoint_writer_hang.dead_writers import STRATEGIES, WRITER
from .. import Absent

RANKS = 1
RIGHT = "raises"
PATIENCE = 4  # seconds

if not projects.has_module(WRITER):
    raise Absent("This release has no writer of its own.")
importlib.import_module(f"{STRATEGIES}.state_dict_saver")
filesystem_async = importlib.import_module(WRITER)


class Hung(BaseException):
    pass


def _give_up(*unused: object) -> None:
    raise Hung


def run() -> object:
    state = {"weight": dist_checkpointing.ShardedTensor.from_rank_offsets("weight", torch.ones(2))}
    # Megatron would spawn this manager, which takes longer than all the rest.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    signal.signal(signal.SIGALRM, _give_up)
    broken = mock.patch.object(filesystem_async, "_write_item", side_effect=SystemExit(1))
    with tempfile.TemporaryDirectory() as folder, broken:
        signal.alarm(PATIENCE)
        try:
            dist_checkpointing.save(state, folder)
        except Hung:
            return "hangs"
        except (RuntimeError, CheckpointException, SystemExit):
            return "raises"
        finally:
            signal.alarm(0)
    return "passes"
