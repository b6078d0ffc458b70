"""Putting all ranks' shards together into whole tensors, and comparing the copies on the way."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from typing import Iterable, NamedTuple, Sequence

from ..record import files
from ..record.files import Header, Shard
from . import vectors
from .reading import StepId
from .result import GRADIENT, WEIGHT
from .vectors import Vector

_GRADIENT_START = 4 * files.WEIGHT_BUCKETS
_UPDATE_START = _GRADIENT_START + 4 * files.GRADIENT_BUCKETS


class Held(NamedTuple):
    rank: int
    shard: Shard
    sketches: bytes


class Copy(NamedTuple):
    """One copy of a block's weights or gradient, and the ranks that hold it."""

    ranks: list[int]
    sketch: Vector


class Mismatch(NamedTuple):
    """Two copies that are not the same to the bit."""

    quantity: str
    bits: int
    first: Copy
    other: Copy


@dataclass
class Whole:
    """A whole tensor. A sketch is None if the ranks' shards do not cover it."""

    name: str
    role: str
    shape: Sequence[int]
    weight_bits: int
    is_in_norm: bool
    weights: Vector | None
    gradient: Vector | None
    update: Vector | None
    gradient_squares: float
    mismatches: list[Mismatch]


@dataclass
class AssembledStep:
    """One step of one model, on all ranks."""

    id: StepId
    header: Header  # the first rank's, for what all ranks share
    tensors: list[Whole]  # in backward order
    norms: dict[int, float]  # by rank
    lr: float | None
    loss: float | None
    batch: dict[str, Fraction]  # the mean hash, which copies of the tokens on other ranks keep
    micro_batch_size: int | None
    dropout: set[float]
    rngs: list[str]
    routing: dict[str, Vector]
    fixes_off: dict[str, bool]
    unplaced: dict[str, str]  # the reason, by the parameter's name


def assemble(step_id: StepId, ranks: Iterable[tuple[int, Header, bytes]]) -> AssembledStep:
    held: dict[str, list[Held]] = defaultdict(list)
    positions: dict[str, tuple[int, int, int]] = {}
    headers: dict[int, Header] = {}
    for rank, header, sketches in ranks:
        for index, shard in enumerate(header.shards):
            own = sketches[index * files.SHARD_BYTES : (index + 1) * files.SHARD_BYTES]
            held[shard.name].append(Held(rank, shard, own))
            position = shard.chunk, header.pipeline_rank, index
            positions[shard.name] = min(position, positions.get(shard.name, position))
        header.shards = []
        headers[rank] = header
    backward = sorted(held, key=lambda name: (positions[name], name), reverse=True)
    return _make_step(step_id, headers, [_make_whole(held.pop(name)) for name in backward])


def _make_step(step_id: StepId, by_rank: dict[int, Header], tensors: list[Whole]) -> AssembledStep:
    headers = list(by_rank.values())
    loss, weight = vectors.add_up([header.loss for header in headers])
    batch = {name: vectors.add_up([h.batch[name] for h in headers]) for name in headers[0].batch}
    routing: dict[str, list[Vector]] = defaultdict(list)
    fixes_off: dict[str, bool] = defaultdict(bool)
    for header in headers:
        for name, counts in header.routing.items():
            routing[name].append(counts)
        for fix_id, had_hit in header.fixes_off.items():
            fixes_off[fix_id] |= had_hit
    return AssembledStep(
        id=step_id,
        header=headers[0],
        tensors=tensors,
        norms={rank: header.norm for rank, header in by_rank.items() if header.norm is not None},
        lr=max((header.lr for header in headers if header.lr is not None), default=None),
        loss=loss / weight if weight else None,
        batch={
            name: Fraction(total) / int(count) for name, (total, count) in batch.items() if count
        },
        micro_batch_size=max(header.micro_batch_size or 0 for header in headers) or None,
        dropout={rate for header in headers for rate in header.dropout},
        rngs=[header.rng for header in headers],
        routing={name: vectors.add_up(counts) for name, counts in routing.items()},
        fixes_off=dict(fixes_off),
        unplaced={n: why for h in headers for why, names in h.unplaced.items() for n in names},
    )


def _make_whole(held: list[Held]) -> Whole:
    first = held[0].shard
    blocks: dict[tuple[int, ...], list[Held]] = defaultdict(list)
    for each in held:
        blocks[(*each.shard.offset, *each.shard.shape)].append(each)
    is_covered = sum(math.prod(b[0].shard.shape) for b in blocks.values()) == math.prod(
        first.whole_shape
    )
    weights, gradients, mismatches = [], [], []
    for block in blocks.values():
        weight_copies, gradient_copies = _list_weight_copies(block), _group_owners(block)
        weights += weight_copies[:1]
        gradients += gradient_copies[:1]
        mismatches += _find_mismatch(WEIGHT, first.weight_bits, weight_copies)
        mismatches += _find_mismatch(GRADIENT, first.gradient_bits, _distinct(gradient_copies))
    owners = [each for copy in gradients for each in copy]
    has_gradient = is_covered and len(gradients) == len(blocks)
    has_update = has_gradient and all(each.shard.has_update for each in owners)
    has_weights = is_covered and first.weight_bits > 0
    return Whole(
        name=first.name,
        role=first.role,
        shape=first.whole_shape,
        weight_bits=first.weight_bits,
        is_in_norm=first.is_in_norm,
        weights=vectors.add_up([copy.sketch for copy in weights]) if has_weights else None,
        gradient=_add_sketches(owners, _GRADIENT_START, _UPDATE_START) if has_gradient else None,
        update=_add_sketches(owners, _UPDATE_START, files.SHARD_BYTES) if has_update else None,
        gradient_squares=sum(each.shard.gradient_squares for each in owners),
        mismatches=mismatches,
    )


def _list_weight_copies(block: list[Held]) -> list[Copy]:
    """The distinct ones. In a right run there is one."""
    ranks_by_content = defaultdict(list)
    for each in block:
        ranks_by_content[each.sketches[:_GRADIENT_START]].append(each.rank)
    return [Copy(ranks, vectors.unpack(content)) for content, ranks in ranks_by_content.items()]


def _group_owners(block: list[Held]) -> list[list[Held]]:
    """Each group of ranks whose optimizers together own all of the block."""
    groups = defaultdict(list)
    for each in block:
        if each.shard.owned:
            groups[each.shard.first_rank, each.shard.chunk].append(each)
    size = math.prod(block[0].shard.shape)
    return [group for group in groups.values() if sum(h.shard.owned for h in group) == size]


def _distinct(groups: list[list[Held]]) -> list[Copy]:
    if len(groups) < 2:
        return []
    by_content: dict[bytes, Copy] = {}
    for group in groups:
        content = b"".join(each.sketches[_GRADIENT_START:_UPDATE_START] for each in group)
        if content not in by_content:
            by_content[content] = Copy([], _add_sketches(group, _GRADIENT_START, _UPDATE_START))
        by_content[content].ranks.extend(each.rank for each in group)
    return list(by_content.values())


def _find_mismatch(quantity: str, bits: int, copies: list[Copy]) -> list[Mismatch]:
    """The copy that is furthest from the first, if there are several."""
    if len(copies) < 2:
        return []

    def distance(copy: Copy) -> float:
        found = math.dist(copy.sketch, copies[0].sketch)
        return math.inf if math.isnan(found) else found

    return [Mismatch(quantity, bits, copies[0], max(copies[1:], key=distance))]


def _add_sketches(owners: list[Held], start: int, end: int) -> Vector:
    return vectors.add_up_packed([each.sketches[start:end] for each in owners])
