"""Count sketches: each value is added, with a sign, into one of a few buckets.

The bucket and the sign are hashed from the value's coordinates in the whole tensor. So the
sketches of its shards add up to the same vector in every layout, and the distance between two
sketches estimates the distance between their tensors. We hash each row and each column, and
combine the two, since hashing each value would cost far more. All sums are in float64, which
keeps TF32 out and lets a small update survive the difference of two sketches.

Matrices of one shape go through the same kernels together, since a rank can have thousands.
"""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from . import files

BUCKETS = files.BUCKETS[files.GRADIENT]
# These bound the memory that sketching takes, whatever the sizes of the tensors.
MOST_VALUES = 2**17  # that are widened at once; they fit a CPU's cache
MOST_IN_A_BATCH = 2**21
MOST_ON_A_GPU = 2**23  # for both, where each kernel launch counts
MOST_ROWS = 2**20
MOST_COLUMNS = 2**12


class Block(NamedTuple):
    """Where a contiguous piece of a parameter lies in the whole tensor."""

    name: str
    offset: Sequence[int]
    shape: Sequence[int]

    def salt(self, axis: int) -> int:
        """What is added to the numbers of its rows (0) or columns (1) before they are hashed."""
        return (zlib.crc32(self.name.encode()) + axis) * 0x9E3779B1 % 2**32


class Values(NamedTuple):
    """Consecutive values of a flattened block, from the index `start` on."""

    block: Block
    tensor: Tensor
    start: int = 0


class Sketches(NamedTuple):
    buckets: Tensor  # a row for each of the values that were given
    squares: Tensor  # the exact sums


class Rectangle(NamedTuple):
    owner: int  # the index of its values
    block: Block
    first_row: int
    first_column: int
    matrix: Tensor


def sketch_all(values: Sequence[Values], device: torch.device) -> Sketches:
    """The results are on that device. An offloaded optimizer has some tensors on the host."""
    total = torch.zeros(len(values), BUCKETS + 1, dtype=torch.float64, device=device)
    by_device: dict[torch.device, dict[object, list[Rectangle]]] = defaultdict(dict)
    for owner, each in enumerate(values):
        for part in _cut_into_rectangles(owner, each):
            columns = part.first_column, *part.block.offset[1:], *part.block.shape[1:]
            kind = part.matrix.shape, part.matrix.dtype, columns
            by_device[part.matrix.device].setdefault(kind, []).append(part)
    for where, kinds in by_device.items():
        batches = [batch for alike in kinds.values() for batch in _split_into_batches(alike)]
        table = [_describe(part) for batch in batches for part in batch]
        uploaded = torch.tensor(table, device="cpu").to(where, non_blocking=True)
        rows = uploaded.split([len(batch) for batch in batches])
        found = torch.cat([_sketch_batch(*pair) for pair in zip(batches, rows)])
        total.index_add_(0, uploaded[:, 0].to(device), found.to(device))
    return Sketches(total[:, :BUCKETS], total[:, BUCKETS])


def _describe(part: Rectangle) -> tuple[int, int, int]:
    first_row = part.block.offset[0] + part.first_row
    return part.owner, first_row + part.block.salt(0), part.block.salt(1)


def _split_into_batches(alike: list[Rectangle]) -> list[list[Rectangle]]:
    matrix = alike[0].matrix
    most = MOST_IN_A_BATCH if matrix.device.type == "cpu" else MOST_ON_A_GPU
    at_once = max(most // max(matrix.numel(), min(len(matrix), 2 * BUCKETS) * BUCKETS), 1)
    return [alike[index : index + at_once] for index in range(0, len(alike), at_once)]


def _sketch_batch(batch: list[Rectangle], table: Tensor) -> Tensor:
    """For each rectangle: its buckets, and then its sum of squares."""
    first, device = batch[0], table.device
    matrices = torch.stack([each.matrix for each in batch]) if batch[1:] else first.matrix[None]
    count, height, width = matrices.shape
    columns = number_columns(first.block, _count_from(first.first_column, width, device))
    column_buckets, column_signs = _bucket_and_sign(columns + table[:, 2:])
    row_buckets, row_signs = _bucket_and_sign(_count_from(0, height, device) + table[:, 1:2])
    if height > 2 * BUCKETS:
        by_row, squares = _add_rows(matrices, row_buckets, row_signs)
        row_buckets = _count_from(0, BUCKETS, device).expand(count, -1)
    else:
        by_row = matrices * row_signs[:, :, None]
        squares = by_row.square().sum((1, 2))
    by_both = by_row.new_zeros(count, by_row.size(1), BUCKETS)
    by_row *= column_signs[:, None]
    by_both.scatter_add_(2, column_buckets[:, None].expand_as(by_row), by_row)
    # A value's bucket is its column's minus its row's, modulo their number.
    shifted = (row_buckets[:, :, None] + _count_from(0, BUCKETS, device)) & (BUCKETS - 1)
    return torch.cat([by_both.gather(2, shifted).sum(1), squares[:, None]], 1)


def _add_rows(matrices: Tensor, buckets: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Each matrix's signed sum of the rows in each bucket, and its sum of squares."""
    count, _, width = matrices.shape
    # A slot for each sign saves multiplying every value by its sign.
    slots = buckets + BUCKETS * ((signs < 0) + 2 * _count_from(0, count, buckets.device)[:, None])
    rows = matrices.flatten(0, 1)
    at_once = max((MOST_VALUES if rows.device.type == "cpu" else MOST_ON_A_GPU) // width, 1)
    buffer = rows.new_empty(min(at_once, len(rows)), width, dtype=torch.float64)
    by_slot, norms = buffer.new_zeros(count * 2 * BUCKETS, width), []
    for part, own_slots in zip(rows.split(at_once), slots.flatten().split(at_once)):
        widened = buffer[: len(part)].copy_(part)
        norms.append(torch.linalg.vector_norm(widened, dim=1))
        by_slot.index_add_(0, own_slots, widened)
    plus, minus = by_slot.view(count, 2, BUCKETS, width).unbind(1)
    return plus - minus, torch.cat(norms).view(count, -1).square().sum(1)


def fold(buckets: Tensor, quantity: str) -> Tensor:
    """The same tensors' sketches, with as many buckets as that quantity gets."""
    fewer = files.BUCKETS[quantity]
    return buckets.view(len(buckets), BUCKETS // fewer, fewer).sum(1)


def hash_integers(numbers: Tensor) -> Tensor:
    """32 well-mixed bits for each. No product here overflows an int64."""
    mixed = numbers & 0xFFFFFFFF
    for factor in (0x7FEB352D, 0x5BD1E995):
        mixed = (mixed ^ (mixed >> 16)) * factor & 0xFFFFFFFF
    return mixed ^ (mixed >> 16)


def _cut_into_rectangles(owner: int, values: Values) -> Iterator[Rectangle]:
    block, tensor, start = values
    width, count = math.prod(block.shape[1:]), tensor.numel()
    head = min(-start % width, count)  # what is left of the row in which they start
    body = (count - head) // width * width
    for begin, end in ((0, head), (head, head + body), (head + body, count)):
        if begin < end:
            row, column = divmod(start + begin, width)
            matrix = tensor if end - begin == count else tensor.reshape(-1)[begin:end]
            if matrix.shape[1:] != (min(width, end - begin),):
                matrix = matrix.reshape(-1, min(width, end - begin))
            for down, rows in _split(matrix, MOST_ROWS, axis=0):
                for across, part in _split(rows, MOST_COLUMNS, axis=1):
                    yield Rectangle(owner, block, row + down, column + across, part)


def _split(matrix: Tensor, most: int, axis: int) -> Iterator[tuple[int, Any]]:
    parts = matrix.split(most, axis) if matrix.size(axis) > most else [matrix]
    return zip(range(0, matrix.size(axis), most), parts)


def _count_from(first: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(first, first + count, device=device)


def number_columns(block: Block, columns: Tensor) -> Tensor:
    """A column is a place in all axes but the first. Its number holds its coordinates there."""
    numbers = torch.zeros_like(columns)
    for offset, size in zip(reversed(block.offset[1:]), reversed(block.shape[1:])):
        numbers = (numbers * 1_000_003 + offset + columns % size) & 0xFFFFFFFF
        columns = columns // size
    return numbers


def _bucket_and_sign(numbers: Tensor) -> tuple[Tensor, Tensor]:
    hashes = hash_integers(numbers)
    return hashes % BUCKETS, (hashes >> 31).double() * 2 - 1
