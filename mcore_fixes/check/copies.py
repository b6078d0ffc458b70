"""One quantity of one step: each shard's sketch, and how far its other copies are from that.

Ranks come one at a time, and only the first whole copy of a shard is kept. So the memory grows
with the model, and not with the number of ranks.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from ..record.files import Array


class Partial(NamedTuple):
    """The parts of one copy that have come so far."""

    ranks: list[int]
    sums: Array  # the number of values, their sum of squares, and then the sketch


class Batch(NamedTuple):
    """Whole copies that the same ranks hold."""

    ranks: list[int]
    shards: Array
    gaps: Array | None  # from the first copies; None if they are the same to the bit


class Copies:
    """Shards have numbers that all ranks share, and that grow as new ones are met."""

    def __init__(self, buckets: int) -> None:
        self.sketches = np.zeros((0, buckets))
        self.squares = np.zeros(0)
        self.is_known = np.zeros(0, bool)
        self.largest_gaps = np.zeros(0)
        self.largest_norms = np.zeros(0)
        self._batches: list[Batch] = []
        self._partial: dict[Any, Partial] = {}

    def make_room(self, count: int) -> None:
        for name in ("sketches", "squares", "is_known", "largest_gaps", "largest_norms"):
            array = getattr(self, name)
            if len(array) < count:
                more = np.zeros((max(count, len(array)), *array.shape[1:]), array.dtype)
                setattr(self, name, np.concatenate([array, more]))

    def add(self, rank: int, shards: Array, sizes: Array, groups: Array, sums: Array) -> None:
        """A row of `sums` is as in `Partial`. Parts of one shard and one group make one copy."""
        is_whole = sums[:, 0] == sizes
        self._add_whole([rank], shards[is_whole], sums[is_whole])
        completed: dict[tuple[int, ...], dict[int, Array]] = {}
        keys = zip(shards[~is_whole].tolist(), groups[~is_whole].tolist())
        for key, size, row in zip(keys, sizes[~is_whole].tolist(), sums[~is_whole]):
            if key not in self._partial:
                self._partial[key] = Partial([], np.zeros_like(row))
            ranks, total = self._partial[key]
            ranks.append(rank)
            total += row
            if total[0] == size:
                del self._partial[key]
                completed.setdefault(tuple(ranks), {})[key[0]] = total
        for holders, rows in completed.items():
            self._add_whole(list(holders), np.array(list(rows)), np.stack(list(rows.values())))

    def _add_whole(self, ranks: list[int], shards: Array, sums: Array) -> None:
        is_new = ~self.is_known[shards]
        self.squares[shards[is_new]] = sums[is_new, 1]
        self.sketches[shards[is_new]] = sums[is_new, 2:]
        self.is_known[shards] = True
        gaps = np.linalg.norm(sums[:, 2:] - self.sketches[shards], axis=1)
        with np.errstate(invalid="ignore"):  # a NaN is kept, and found later
            np.maximum.at(self.largest_gaps, shards, gaps)
            np.maximum.at(self.largest_norms, shards, np.linalg.norm(sums[:, 2:], axis=1))
        kept = gaps.astype(np.float32) if gaps.any() else None
        self._batches.append(Batch(ranks, shards.astype(np.int32), kept))

    def list_holders(self, shard: int) -> tuple[list[int], list[int]]:
        """The ranks whose copy is that of the first, and those whose copy is furthest from it."""
        near, far = set(), set()
        for batch in self._batches:
            for index in np.flatnonzero(batch.shards == shard):
                gap = 0 if batch.gaps is None else batch.gaps[index]
                if gap == 0:
                    near.update(batch.ranks)
                elif gap == np.float32(self.largest_gaps[shard]):
                    far.update(batch.ranks)
        return sorted(near), sorted(far)
