"""Writes an MLP's weights in the pieces that FSDP2 wrote at DP=2, and loads them whole."""

from __future__ import annotations

import tempfile
from typing import Any

import torch

from megatron.core import dist_checkpointing, distributed

from .. import Absent
from .._common import on_device, plain
from . import _saving

RANKS = 1
RIGHT = list(range(8))

if not hasattr(distributed, "TorchFullyShardedDataParallel"):
    raise Absent("This release cannot train under torch's FSDP2.")


def _in_pieces(key: str, pieces: list[torch.Tensor]) -> list[object]:
    shard = dist_checkpointing.ShardedTensor.from_rank_offsets
    return [shard(key, piece, (0, index, len(pieces))) for index, piece in enumerate(pieces)]


def run() -> object:
    _saving.prepare()
    rows = on_device(RIGHT)[:, None]
    # The first halves of both ranks' rows came first, and then the second halves.
    as_written = [rows[start : start + 2] for start in (0, 4, 2, 6)]
    saved = {
        "first": _in_pieces("mlp.linear_fc1.weight", as_written),
        "second": _in_pieces("mlp.linear_fc2.weight", list(rows.chunk(2))),
    }
    with tempfile.TemporaryDirectory() as folder:
        dist_checkpointing.save(saved, folder)
        wanted = {"first": _in_pieces("mlp.linear_fc1.weight", [torch.zeros_like(rows)])}
        loaded: Any = dist_checkpointing.load(wanted, folder)
    return plain(loaded["first"][0].flatten())
