"""Putting all ranks' entries together into whole tensors and whole blocks."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Iterable, NamedTuple, Sequence

import numpy as np

from ..record import files
from ..record.files import GRADIENT, UPDATE, WEIGHT, Header, Record, Shard
from .copies import Copies
from .reading import StepId

if TYPE_CHECKING:
    from ..record.files import Array


@dataclass
class Whole:
    """A whole tensor."""

    name: str
    role: str
    shape: Sequence[int]
    weight_bits: int
    gradient_bits: int
    is_in_norm: bool
    stage: int  # of the pipeline
    shards: list[int]  # their numbers in `AssembledStep.copies`
    # By the quantity, if the ranks' shards cover all of it.
    sketches: dict[str, Array] = field(default_factory=dict)
    gradient_squares: float = 0


class BlockSketch(NamedTuple):
    """Of one pass of one block, summed over the tokens that get a gradient."""

    tokens: float
    positions: float  # a sum of hashes
    sizes: float  # a sum of logarithms
    weighted: Array
    waves: Array  # a row for each sharpness


@dataclass
class AssembledStep:
    """One step of one model, on all ranks."""

    id: StepId
    header: Header  # the first rank's, for what all ranks share
    tensors: list[Whole] = field(default_factory=list)  # in backward order
    copies: dict[str, Copies] = field(default_factory=dict)  # by the quantity
    blocks: dict[tuple[str, str], BlockSketch] = field(default_factory=dict)  # in forward order
    # By the block: each expert's tokens. A second row has those of them that get a gradient.
    routed: dict[str, Array] = field(default_factory=dict)
    sequences: float = 0  # the most that any router has seen
    norms: dict[int, float] = field(default_factory=dict)  # by rank
    lr: float | None = None
    loss: float | None = None
    # The mean hash, which copies of the tokens on other ranks keep.
    batch: dict[str, Fraction] = field(default_factory=dict)
    micro_batch_size: int | None = None
    dropout: set[float] = field(default_factory=set)
    rngs: list[str] = field(default_factory=list)
    fixes_off: dict[str, bool] = field(default_factory=dict)
    unplaced: dict[str, str] = field(default_factory=dict)  # the reason, by the parameter's name
    why_no_blocks: str = ""


def assemble(step_id: StepId, ranks: Iterable[tuple[int, Record]]) -> AssembledStep:
    tensors, blocks = _Tensors(), _Blocks()
    sums: dict[str, Any] = defaultdict(int)
    step = None
    for rank, record in ranks:
        step = step or AssembledStep(step_id, record.header)
        _add_header(step, rank, record.header)
        tensors.add(rank, record)
        blocks.add(record)
        for name, array in record.entries.items():
            if name.startswith(("batch.", "routed.", "sequences.", "loss")):
                sums[name] += array.astype(object if name.startswith("batch.") else float)
    assert step is not None
    step.tensors, step.copies, step.blocks = tensors.finish(), tensors.copies, blocks.finish()
    _take_sums(step, sums)
    return step


def _add_header(step: AssembledStep, rank: int, header: Header) -> None:
    if header.norm is not None:
        step.norms[rank] = header.norm
    if header.lr is not None:
        step.lr = max(header.lr, step.lr or 0)
    step.micro_batch_size = header.micro_batch_size or step.micro_batch_size
    step.dropout.update(header.dropout)
    step.rngs.append(header.rng)
    for fix_id, had_hit in header.fixes_off.items():
        step.fixes_off[fix_id] = had_hit or step.fixes_off.get(fix_id, False)
    step.unplaced.update({name: why for why, names in header.unplaced.items() for name in names})
    step.why_no_blocks = step.why_no_blocks or header.why_no_blocks


def _take_sums(step: AssembledStep, sums: dict[str, Any]) -> None:
    for name, total in sums.items():
        kind, _, rest = name.partition(".")
        if kind == "routed":
            step.routed[rest] = total
        elif kind == "sequences":
            step.sequences = max(step.sequences, float(total[0]))
        elif kind == "batch" and total[1]:
            step.batch[rest] = Fraction(*total)
        elif kind == "loss" and total[1]:
            step.loss = float(total[0] / total[1])


class _Tensors:
    def __init__(self) -> None:
        self.copies = {quantity: Copies(count) for quantity, count in files.BUCKETS.items()}
        self._numbers: dict[tuple[object, ...], int] = {}  # by the shard's name and place
        self._sizes: list[int] = []
        self._wholes: dict[str, Whole] = {}
        self._order: dict[str, tuple[int, int, int]] = {}
        self._tables: dict[tuple[Shard, ...], Array] = {}

    def add(self, rank: int, record: Record) -> None:
        table = self._tables.get(record.shards)
        if table is None:
            table = self._tables[record.shards] = self._make_table(record)
        for quantity, copies in self.copies.items():
            index, first_rank, count = record.entries[f"{quantity}.parts"].T
            shards, sizes, chunks = table[index].T
            squares = record.entries.get(f"{quantity}.squares", np.zeros(len(index)))
            sums = np.column_stack([count, squares, record.entries[f"{quantity}.sketch"]])
            copies.add(rank, shards, sizes, first_rank + (chunks << 32), sums)

    def _make_table(self, record: Record) -> Array:
        """For each of a rank's shards: its number, its size and its chunk."""
        rows, stage = [], record.header.pipeline_rank
        for index, shard in enumerate(record.shards):
            name, place = shard.name, (shard.name, *shard.offset, *shard.shape)
            if name not in self._wholes:
                bits = shard.weight_bits, shard.gradient_bits
                whole = Whole(
                    name, shard.role, shard.whole_shape, *bits, shard.is_in_norm, stage, []
                )
                self._wholes[name] = whole
            if place not in self._numbers:
                self._numbers[place] = len(self._sizes)
                self._sizes.append(math.prod(shard.shape))
                self._wholes[name].shards.append(self._numbers[place])
            position = shard.chunk, stage, index
            self._order[name] = min(position, self._order.get(name, position))
            rows.append((self._numbers[place], math.prod(shard.shape), shard.chunk))
        for copies in self.copies.values():
            copies.make_room(len(self._sizes))
        return np.array(rows, np.int64).reshape(-1, 3)

    def finish(self) -> list[Whole]:
        for whole in self._wholes.values():
            is_covered = sum(self._sizes[n] for n in whole.shards) == math.prod(whole.shape)
            for quantity in (WEIGHT, GRADIENT, UPDATE):
                copies = self.copies[quantity]
                if is_covered and copies.is_known[whole.shards].all():
                    whole.sketches[quantity] = copies.sketches[whole.shards].sum(0)
            whole.gradient_squares = float(self.copies[GRADIENT].squares[whole.shards].sum())
        names = sorted(self._wholes, key=lambda name: (self._order[name], name), reverse=True)
        return [self._wholes[name] for name in names]


class _Blocks:
    def __init__(self) -> None:
        self._sums: dict[tuple[Any, ...], list[Array]] = {}  # by a stage and its list of blocks

    def add(self, record: Record) -> None:
        if record.header.blocks:
            key = record.header.pipeline_rank, *map(tuple, record.header.blocks)
            arrays = [record.entries[f"blocks.{name}"] for name in ("totals", "weighted", "sketch")]
            totals = self._sums.setdefault(key, [np.zeros(each.shape) for each in arrays])
            for total, array in zip(totals, arrays):
                total += array

    def finish(self) -> dict[tuple[str, str], BlockSketch]:
        by_block: dict[tuple[str, str], list[Any]] = {}
        places: dict[tuple[str, str], tuple[int, int, int]] = {}
        for (stage, *blocks), arrays in self._sums.items():
            for index, ((name, which, chunk), totals, *sketches) in enumerate(zip(blocks, *arrays)):
                places.setdefault((name, which), (chunk, stage, index))
                by_block.setdefault((name, which), []).append([*totals, *sketches])
        in_order = sorted(places, key=places.__getitem__)
        return {key: BlockSketch._make(map(sum, zip(*by_block[key]))) for key in in_order}
