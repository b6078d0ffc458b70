"""Records that no job wrote, for the tests and the benchmark of `check`. It needs no torch."""

from __future__ import annotations

import dataclasses
import math
import random
import struct
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from mcore_fixes.record import files
from mcore_fixes.record.files import Header, Shard


class Held(NamedTuple):
    """A shard, with its three sketches."""

    shard: Shard
    weights: Sequence[float]
    gradient: Sequence[float]
    update: Sequence[float]


def unit_vector(seed: str, length: int) -> list[float]:
    chance = random.Random(seed)
    values = [chance.gauss(0, 1) for _ in range(length)]
    norm = math.hypot(*values)
    return [value / norm for value in values]


def replicated(name: str, rank: int = 0, step: int = 1, **fields: Any) -> Held:
    """All of a matrix, whose gradient has the norm 1."""
    shard = Shard(name, files.TRAINABLE, 0, [8, 8], [0, 0], [8, 8], 32, 32, rank, 64, 1, True, True)
    return Held(
        shard._replace(**fields),
        weights=unit_vector(f"weights {name} {step}", files.WEIGHT_BUCKETS),
        gradient=unit_vector(f"gradient {name} {step}", files.GRADIENT_BUCKETS),
        update=unit_vector(f"update {name} {step}", files.UPDATE_BUCKETS),
    )


def make_header(held: Sequence[Held], step: int, **fields: Any) -> Header:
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
        norm=math.sqrt(sum(each.shard.gradient_squares for each in held)),
        lr=0.001,
        loss=[2.5, 1],
        batch={"tokens": [1000 + step, 8], "labels": [2000 + step, 8]},
        micro_batch_size=1,
        routing={},
        unplaced={},
        shards=[each.shard for each in held],
    )
    return dataclasses.replace(header, **fields)


def pack(held: Sequence[Held]) -> bytes:
    values = [value for each in held for value in (*each.weights, *each.gradient, *each.update)]
    return struct.pack(f"<{len(values)}f", *values)


def write(folder: Path, step: int, rank: int, held: Sequence[Held], **fields: Any) -> Path:
    path = folder / files.name_of(model=0, step=step, rank=rank)
    files.write(path, make_header(held, step, **fields), pack(held))
    return path
