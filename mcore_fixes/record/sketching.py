"""Count sketches: each value is added, with a sign, into one of a few buckets.

The bucket and the sign are hashed from the value's coordinates in the whole tensor. So the
sketches of its shards add up to the same vector in every layout, and the distance between two
sketches estimates the distance between their tensors. We hash each row and each column, and
combine the two, since hashing each value would cost far more. All sums are in float64, which
keeps TF32 out and lets a small update survive the difference of two sketches.
"""

from __future__ import annotations

import math
import zlib
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from .files import GRADIENT_BUCKETS as BUCKETS

# These bound the memory that a sketch takes, whatever the size of its tensor.
MOST_VALUES = 2**17  # which fit a CPU's cache
MOST_ON_A_GPU = 2**23  # where each kernel launch counts
MOST_ROWS = 2**20
MOST_COLUMNS = 2**12


class Block(NamedTuple):
    """Where a contiguous piece of a parameter lies in the whole tensor."""

    name: str
    offset: Sequence[int]
    shape: Sequence[int]


class Sketch(NamedTuple):
    buckets: Tensor
    squares: Tensor  # the exact sum


def sketch(block: Block, values: Tensor, start: int = 0) -> Sketch:
    """`values` is flat, and starts at that index of the flattened block."""
    seed, device = zlib.crc32(block.name.encode()), values.device
    by_both = torch.zeros(BUCKETS, BUCKETS, dtype=torch.float64, device=device)
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for first_row, first_column, matrix in _matrices(values, start, math.prod(block.shape[1:])):
        columns = _number_columns(block, _count_from(first_column, matrix.size(1), device))
        column_buckets, signs = _bucket_and_sign(columns, seed + 1)
        rows = _count_from(block.offset[0] + first_row, len(matrix), device)
        row_buckets, row_signs = _bucket_and_sign(rows, seed)
        if len(matrix) > 2 * BUCKETS:
            # A slot for each sign saves multiplying every value by its sign.
            slots = row_buckets + BUCKETS * (row_signs < 0)
            by_slot, matrix_squares = _add_rows(matrix, slots)
            by_row = by_slot[:BUCKETS].sub_(by_slot[BUCKETS:])
            row_buckets, row_signs = _count_from(0, BUCKETS, device), row_signs.new_ones(BUCKETS)
        else:
            by_row = matrix.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
            matrix_squares = by_row.view(-1) @ by_row.view(-1)
        by_column = torch.zeros(len(by_row), BUCKETS, dtype=torch.float64, device=device)
        by_column.scatter_add_(1, column_buckets.expand_as(by_row), by_row.mul_(signs))
        by_both.index_add_(0, row_buckets, by_column * row_signs[:, None])
        squares += matrix_squares
    return Sketch(_add_diagonals(by_both), squares)


def _add_rows(matrix: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of the rows in each slot, and that of all squares."""
    width = matrix.size(1)
    at_once = max((MOST_VALUES if matrix.device.type == "cpu" else MOST_ON_A_GPU) // width, 1)
    buffer = matrix.new_empty(min(at_once, len(matrix)), width, dtype=torch.float64)
    by_slot, squares = buffer.new_zeros(2 * BUCKETS, width), buffer.new_zeros(())
    for index, part in _split(matrix, at_once):
        widened = buffer[: len(part)].copy_(part)
        squares += widened.view(-1) @ widened.view(-1)
        by_slot.index_add_(0, slots[index : index + at_once], widened)
    return by_slot, squares


def fold(buckets: Tensor, fewer: int) -> Tensor:
    """The same tensor's sketch with fewer buckets."""
    return buckets.view(-1, fewer).sum(0)


def hash_integers(numbers: Tensor, seed: int) -> Tensor:
    """32 well-mixed bits for each. No product here overflows an int64."""
    mixed = (numbers + seed * 0x9E3779B1 % 2**32) & 0xFFFFFFFF
    for factor in (0x7FEB352D, 0x5BD1E995):
        mixed = (mixed ^ (mixed >> 16)) * factor & 0xFFFFFFFF
    return mixed ^ (mixed >> 16)


def _matrices(values: Tensor, start: int, width: int) -> Iterator[tuple[int, int, Tensor]]:
    """Rectangles that cover the values, each with its first row and its first column."""
    head = min(-start % width, len(values))  # what is left of the row in which they start
    body = (len(values) - head) // width * width
    for begin, end in ((0, head), (head, head + body), (head + body, len(values))):
        if begin < end:
            row, column = divmod(start + begin, width)
            matrix = values[begin:end].view(-1, min(width, end - begin))
            for down, rows in _split(matrix, MOST_ROWS):
                for across, part in _split(rows.t(), MOST_COLUMNS):
                    yield row + down, column + across, part.t()


def _split(matrix: Tensor, rows: int) -> Iterator[tuple[int, Tensor]]:
    return ((index, matrix[index : index + rows]) for index in range(0, len(matrix), rows))


def _count_from(first: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(first, first + count, device=device)


def _number_columns(block: Block, columns: Tensor) -> Tensor:
    """A column is a place in all axes but the first. Its number holds its coordinates there."""
    numbers = torch.zeros_like(columns)
    for offset, size in zip(reversed(block.offset[1:]), reversed(block.shape[1:])):
        numbers = (numbers * 1_000_003 + offset + columns % size) & 0xFFFFFFFF
        columns = columns // size
    return numbers


def _bucket_and_sign(numbers: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    hashes = hash_integers(numbers, seed)
    return hashes % BUCKETS, (hashes >> 31).double() * 2 - 1


def _add_diagonals(by_both: Tensor) -> Tensor:
    """A value's bucket is its column's minus its row's, modulo their number."""
    twice = by_both.repeat(1, 2)
    return twice.as_strided((BUCKETS, BUCKETS), (2 * BUCKETS + 1, 1)).sum(0)
