"""The file that a rank writes for one step of one model. docs/check.md describes its format."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

FORMAT = 2
NAME = re.compile(r"model(\d+)-step(\d+)-rank(\d+)\.record")
WEIGHT, GRADIENT, UPDATE = "weight", "gradient", "update"
# Gradients decide most findings, so their sketches get the most buckets.
BUCKETS = {WEIGHT: 32, GRADIENT: 128, UPDATE: 64}
TRAINABLE, FROZEN, BUFFER = "trainable", "frozen", "buffer"
FORWARD, BACKWARD, ROUTING = "forward", "backward", "routing"
EMBEDDING, OUTPUT_LAYER, LOSS = "embedding", "output_layer", "loss"  # blocks outside the layers
# A block has a sketch for each of these. That for 9 tells errors apart up to about 1/9.
SHARPNESSES = (1, 3, 9, 27, 81)
DTYPES = ("<f4", "<f8", "<i8")
# The norms that the local spec and Transformer Engine's can store under different keys.
FUSED_NORMS = {
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "linear_q_up_proj.layer_norm_": "q_layernorm.",
    "linear_kv_up_proj.layer_norm_": "kv_layernorm.",
}


class Damaged(Exception):
    """The message can follow "because"."""


class Shard(NamedTuple):
    """A block of a whole tensor, as a tensor-parallel rank has it."""

    name: str  # the checkpoint's key, with the numbers of the layer and the expert in it
    role: str
    chunk: int  # the virtual pipeline stage
    whole_shape: Sequence[int]
    offset: Sequence[int]
    shape: Sequence[int]
    weight_bits: int  # 0 if the weights could not be read
    gradient_bits: int
    is_in_norm: bool  # False if Megatron clips it by a norm of its own


@dataclass
class Header:
    """A field that is added gets a default, so that older records still open."""

    world_size: int
    versions: dict[str, str | None]
    layout: dict[str, int]  # the sizes, by "TP", "PP" and so on
    pipeline_rank: int
    settings: dict[str, Any]  # those that the fixes' triggers ask about, and a few more
    fixes_off: dict[str, bool]  # by the id of each fix that was not in force: whether it had a hit
    precision: str  # the coarsest in which it multiplies matrices: fp32, tf32, fp16, bf16 or fp8
    dropout: list[float]
    rng: str  # a digest of the generators' states
    was_skipped: bool
    has_loss_scale: bool
    norm: float | None
    lr: float | None
    micro_batch_size: int | None
    unplaced: dict[str, list[str]]  # by the reason: the parameters that have no shard here
    job: str = ""  # as the scheduler or the launcher names it
    attempt: str = ""  # the same on all ranks, and another each time that the job starts
    started: float = 0  # the time of that
    blocks: list[tuple[str, str, int]] = field(default_factory=list)  # name, pass and chunk
    why_no_blocks: str = ""  # can follow "because"


class Record(NamedTuple):
    header: Header
    shards: tuple[Shard, ...]
    entries: dict[str, Array]


def name_in_any_spec(name: str) -> str:
    for fused, separate in FUSED_NORMS.items():
        name = name.replace(fused, separate)
    return name


def name_of(model: int, step: int, rank: int) -> str:
    return f"model{model}-step{step}-rank{rank}.record"


def write(path: Path, record: Record) -> None:
    index = {name: [array.dtype.str, array.shape] for name, array in record.entries.items()}
    lines = {"format": FORMAT, **vars(record.header), "entries": index}, record.shards
    content = b"".join(json.dumps(each, separators=(",", ":")).encode() + b"\n" for each in lines)
    content += b"".join(array.tobytes() for array in record.entries.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    unfinished.write_bytes(content + struct.pack("<I", zlib.crc32(content)))
    os.replace(unfinished, path)


def read(path: Path) -> Record:
    content = path.read_bytes()
    number = re.match(rb'\{"format":(\d{1,9}),', content)
    if number and int(number[1]) not in (1, FORMAT):
        raise Damaged(f"it has format {int(number[1])}, which needs the mcore-fixes that wrote it")
    if not number or content[-4:] != struct.pack("<I", zlib.crc32(content[:-4])):
        raise Damaged(
            "it is cut short or was changed. It is binary, so copy it again, and not as text"
        )
    line, _, rest = content[:-4].partition(b"\n")
    try:
        fields = json.loads(line)
        known = {name: fields[name] for name in Header.__annotations__ if name in fields}
        return (_read_format_1 if fields["format"] == 1 else _read)(Header(**known), fields, rest)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"its content is not what mcore-fixes writes ({error!r})") from error


def _read(header: Header, fields: dict[str, Any], rest: bytes) -> Record:
    line, _, data = rest.partition(b"\n")
    entries, start = {}, 0
    for name, (dtype, shape) in fields["entries"].items():
        if dtype not in DTYPES:
            raise TypeError("an entry is not made of numbers")
        entries[name] = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
        start += entries[name].nbytes
    return Record(header, _read_shards(line), entries)


@functools.lru_cache(maxsize=256)  # all data-parallel ranks have the same line
def _read_shards(line: bytes) -> tuple[Shard, ...]:
    return tuple(map(_make_shard, json.loads(line)))


def _make_shard(values: list[Any]) -> Shard:
    return Shard._make(tuple(each) if isinstance(each, list) else each for each in values)


def _read_format_1(header: Header, fields: dict[str, Any], data: bytes) -> Record:
    """It has three sketches for every shard, and all else in its first line."""
    rows = fields["shards"]
    sketches = np.frombuffer(data, "<f4").reshape(len(rows), sum(BUCKETS.values()))
    shards = tuple(_make_shard([*row[:8], row[12]]) for row in rows)
    first_rank, owned, squares, has_update = np.array([r[8:12] for r in rows]).reshape(-1, 4).T
    of_owners = np.stack([np.arange(len(rows)), first_rank, owned], 1).astype(np.int64)
    of_weights = np.array([(i, 0, math.prod(s.shape)) for i, s in enumerate(shards)], np.int64)
    kept = {
        WEIGHT: (of_weights.reshape(-1, 3), np.array([s.weight_bits > 0 for s in shards], bool)),
        GRADIENT: (of_owners, owned > 0),
        UPDATE: (of_owners, owned * has_update > 0),
    }
    entries = {f"{GRADIENT}.squares": squares[owned > 0], "loss": np.array(fields["loss"], float)}
    columns = np.split(sketches, np.cumsum(list(BUCKETS.values()))[:-1], axis=1)
    for (quantity, (parts, is_kept)), sketch in zip(kept.items(), columns):
        entries.update({f"{quantity}.parts": parts[is_kept], f"{quantity}.sketch": sketch[is_kept]})
    entries.update({f"batch.{name}": np.array(pair) for name, pair in fields["batch"].items()})
    for name, counts in fields["routing"].items():
        entries[f"routed.{name.rpartition('.router.')[0]}"] = np.array([counts], float)
    header.why_no_blocks = "mcore-fixes 0.3 wrote the records"
    return Record(header, shards, entries)
