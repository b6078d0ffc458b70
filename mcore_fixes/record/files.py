"""The file that a rank writes for one step of one model. docs/check.md describes its format."""

from __future__ import annotations

import json
import os
import re
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Sequence

FORMAT = 1
NAME = re.compile(r"model(\d+)-step(\d+)-rank(\d+)\.record")
# The buckets of each sketch. Gradients decide most findings, so they get the most.
WEIGHT_BUCKETS, GRADIENT_BUCKETS, UPDATE_BUCKETS = 32, 128, 64
SHARD_BYTES = 4 * (WEIGHT_BUCKETS + GRADIENT_BUCKETS + UPDATE_BUCKETS)
TRAINABLE, FROZEN, BUFFER = "trainable", "frozen", "buffer"
# The norms that the local spec and Transformer Engine's can store under different keys.
FUSED_NORMS = {
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "linear_q_up_proj.layer_norm_": "q_layernorm.",
    "linear_kv_up_proj.layer_norm_": "kv_layernorm.",
}


class Damaged(Exception):
    """The message can follow "because"."""


class Shard(NamedTuple):
    """A rank's block of a whole tensor. The weights' sketch is of all of that block."""

    name: str  # the checkpoint's key, with the numbers of the layer and the expert in it
    role: str
    chunk: int  # the virtual pipeline stage
    whole_shape: Sequence[int]
    offset: Sequence[int]
    shape: Sequence[int]
    weight_bits: int  # 0 if the weights could not be read
    gradient_bits: int
    # The distributed optimizer splits a block's gradient and update over several ranks, which all
    # name the first of them. Together they make one copy.
    first_rank: int
    owned: int  # how many of the block's values this rank's optimizer has
    gradient_squares: float
    has_update: bool
    is_in_norm: bool  # False if Megatron clips it by a norm of its own


@dataclass
class Header:
    world_size: int
    versions: dict[str, str | None]
    layout: dict[str, int]  # the sizes, by "TP", "PP" and so on
    pipeline_rank: int
    settings: dict[str, Any]  # those that the fixes' triggers ask about, and a few more
    fixes_off: dict[str, bool]  # by the id of each fix that was not in force: whether it had a hit
    precision: str  # the coarsest in which it multiplies matrices: fp32, tf32, fp16, bf16 or fp8
    dropout: list[float]
    rng: str  # a digest of the GPU generator's state
    was_skipped: bool
    has_loss_scale: bool
    norm: float | None
    lr: float | None
    loss: list[float]  # a sum and its weight, which add up over the ranks
    batch: dict[str, list[int]]  # for "tokens" and "labels": a sum of hashes, and their number
    micro_batch_size: int | None
    routing: dict[str, list[int]]  # by the router's weight: the tokens of each expert
    unplaced: dict[str, list[str]]  # by the reason: the parameters that have no shard here
    shards: list[Shard]


def name_in_any_spec(name: str) -> str:
    for fused, separate in FUSED_NORMS.items():
        name = name.replace(fused, separate)
    return name


def name_of(model: int, step: int, rank: int) -> str:
    return f"model{model}-step{step}-rank{rank}.record"


def write(path: Path, header: Header, sketches: bytes) -> None:
    line = json.dumps({"format": FORMAT, **vars(header)}, separators=(",", ":"))
    content = line.encode() + b"\n" + sketches
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    unfinished.write_bytes(content + struct.pack("<I", zlib.crc32(content)))
    os.replace(unfinished, path)


def read(path: Path) -> tuple[Header, bytes]:
    """The header, and SHARD_BYTES of sketches for each of its shards."""
    content = path.read_bytes()
    number = re.match(rb'\{"format":(\d{1,9}),', content)
    if number and int(number[1]) != FORMAT:
        raise Damaged(f"it has format {int(number[1])}, which needs the mcore-fixes that wrote it")
    if not number or content[-4:] != struct.pack("<I", zlib.crc32(content[:-4])):
        raise Damaged(
            "it is cut short or was changed. It is binary, so copy it again, and not as text"
        )
    line, _, sketches = content[:-4].partition(b"\n")
    try:
        fields = json.loads(line)
        header = Header(**{name: fields[name] for name in Header.__annotations__})
        header.shards = [Shard(*values) for values in header.shards]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Damaged(f"its header is not one that mcore-fixes writes ({error!r})") from error
    if len(sketches) != SHARD_BYTES * len(header.shards):
        raise Damaged("it does not have one sketch for each of its shards")
    return header, sketches
