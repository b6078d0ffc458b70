"""Records that no job wrote, for the tests and the benchmark of `check`. It needs no torch."""

from __future__ import annotations

import dataclasses
import math
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import numpy as np

from mcore_fixes.record import files
from mcore_fixes.record.files import BUCKETS, GRADIENT, UPDATE, WEIGHT, Header, Record, Shard

if TYPE_CHECKING:
    from mcore_fixes.record.files import Array


class Held(NamedTuple):
    """All of a shard, with its three sketches."""

    shard: Shard
    weights: Array
    gradient: Array
    update: Array


def unit_vector(seed: str, length: int) -> Array:
    values = np.random.RandomState(zlib.crc32(seed.encode())).standard_normal(length)
    return values / np.linalg.norm(values)


def replicated(name: str, step: int = 1, **fields: Any) -> Held:
    """A matrix whose gradient has the norm 1."""
    shard = Shard(name, files.TRAINABLE, 0, (8, 8), (0, 0), (8, 8), 32, 32, True)
    sketches = (unit_vector(f"{what} {name} {step}", count) for what, count in BUCKETS.items())
    return Held(shard._replace(**fields), *sketches)


def make_record(held: Sequence[Held], step: int, entries: Any = (), **fields: Any) -> Record:
    """`entries` and `fields` take the place of the usual ones."""
    parts = np.array([(i, 0, math.prod(each.shard.shape)) for i, each in enumerate(held)])
    sketches = [np.array(column) for column in zip(*(each[1:] for each in held))]
    squares = np.square(sketches[1]).sum(1)
    arrays = {f"{GRADIENT}.squares": squares, "loss": np.array([2.5, 1])}
    for quantity, sketch in zip((WEIGHT, GRADIENT, UPDATE), sketches):
        arrays.update({f"{quantity}.parts": parts, f"{quantity}.sketch": sketch.astype(np.float32)})
    arrays.update(batch_of(step), **dict(entries))
    header = Header(
        world_size=1,
        versions={"megatron-core": "0.16.1"},
        layout={"TP": 1, "PP": 1, "DP": 1},
        pipeline_rank=0,
        settings={"clip_grad": 1.0},
        fixes_off={},
        precision="fp32",
        dropout=[],
        rng="",
        was_skipped=False,
        has_loss_scale=False,
        norm=math.sqrt(squares.sum()),
        lr=0.001,
        micro_batch_size=1,
        unplaced={},
    )
    return Record(dataclasses.replace(header, **fields), tuple(h.shard for h in held), arrays)


def batch_of(step: int) -> dict[str, Array]:
    return {"batch.tokens": np.array([1000 + step, 8]), "batch.labels": np.array([2000 + step, 8])}


def write(folder: Path, step: int, rank: int, held: Sequence[Held], **fields: Any) -> Path:
    path = folder / files.name_of(model=0, step=step, rank=rank)
    files.write(path, make_record(held, step, **{"attempt": folder.name, **fields}))
    return path
