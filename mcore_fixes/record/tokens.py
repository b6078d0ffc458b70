"""Sketches of a vector for each token, which add up to the same in every layout.

A token's vector is scaled to length 1, and gives an angle along each of a few fixed directions.
The sketch is the sum of the sines and cosines of those angles over the tokens. A small error turns
a token's angles a little, and a large one turns them anywhere. So the distance between two sketches
gives the tokens' rms error, with each token's error capped at about 1 / sharpness. The sharpest
sketch is thereby not swayed by the few tokens that rounding sends to another expert.

The token's position in its sequence shifts the angles. The sequence's place in the batch plays no
part, so a trainer may deal the sequences out as it likes, and pack them as it likes.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron.core import parallel_state

from .files import SHARPNESSES
from .sketching import hash_integers

WIDTH = 32  # to which a token's vector is projected
ANGLES = 64
PRIME = 65521
TOTALS = 3  # that a row starts with: the tokens, their positions' hashes, and their sizes


class Constants(NamedTuple):
    directions: Tensor
    sharpnesses: Tensor
    multipliers: Tensor  # of a position's hash, one for each angle


@functools.lru_cache(maxsize=None)
def _make_constants(device: torch.device) -> Constants:
    chance = np.random.RandomState(0)  # numpy promises that this one's stream never changes
    arrays = (
        chance.standard_normal((WIDTH, ANGLES)),
        np.array(SHARPNESSES, np.float32)[:, None],
        chance.randint(1, PRIME, ANGLES),
    )
    return Constants(*(torch.from_numpy(each).to(device, non_blocking=True) for each in arrays))


@functools.lru_cache(maxsize=None)
def _make_signs(groups: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    hashes = hash_integers(torch.arange(groups * WIDTH, device=device))
    return ((hashes >> 31) * 2 - 1).to(dtype).view(groups, WIDTH)


def project(vectors: Tensor) -> Tensor:
    """One row of WIDTH for each token. It is linear, and adds no rounding beyond fp32's."""
    rows = vectors.detach().flatten(0, -2)
    if rows.size(1) % WIDTH:
        rows = torch.nn.functional.pad(rows, (0, -rows.size(1) % WIDTH))
    groups = rows.unflatten(1, (-1, WIDTH))
    signs = _make_signs(groups.size(1), rows.device, rows.dtype)
    return torch.sum(groups * signs, 1, dtype=torch.float32)


class Tokens:
    """Those that this rank has of one microbatch, in the order of a [sequence, batch] tensor."""

    def __init__(self, like: Tensor, config: Any, packing: Any, is_sequence_parallel: bool) -> None:
        length, batch = like.shape[:2]
        tp_size = config.tensor_model_parallel_size
        # Without sequence parallelism, all tensor-parallel ranks have the same tokens.
        self.weight = 1.0 if is_sequence_parallel else 1 / tp_size
        first, slices = 0, 1
        if is_sequence_parallel and tp_size > 1:
            first, slices = length * parallel_state.get_tensor_model_parallel_rank(), tp_size
        indices = torch.arange(first, first + length, device=like.device)
        _, positions = find_places(indices, length * slices, config, packing)
        self.hashes = hash_integers(positions + 1)[:, None].expand(-1, batch).flatten() % PRIME
        self.sequences = (positions == 0).sum(0, keepdim=True).double() * (batch * self.weight)

    def sketch(self, vectors: Tensor, counts: Tensor, unit: Tensor | None = None) -> Tensor:
        """The row for projected vectors, of the tokens where `counts` is true.

        A token's size is the logarithm of its length, or of that over the length of `unit`.
        """
        constants = _make_constants(vectors.device)
        vectors = torch.where(counts[:, None], vectors, 0).double()  # padding can hold NaN
        lengths = torch.linalg.vector_norm(vectors, dim=1).clamp(min=1e-30)
        along = vectors @ constants.directions
        shifts = (self.hashes[:, None] * constants.multipliers % PRIME) * (2 * math.pi / PRIME)
        angles = (along / lengths[:, None]).float()[:, None] * constants.sharpnesses
        angles += shifts[:, None]
        waves = torch.cat([angles.cos(), angles.sin()], 2).flatten(1) * counts[:, None]
        if unit is not None:  # 16 bits can lose all that a block adds
            lengths = (lengths / torch.linalg.vector_norm(unit.double(), dim=1)).clamp(min=1e-3)
        totals = torch.stack([torch.ones_like(lengths), self.hashes.double(), lengths.log()], 1)
        sums = (
            torch.where(counts[:, None], totals, 0).sum(0),
            (along * shifts.cos()).sum(0),  # in which each token weighs as much as it is long
            waves.sum(0),
        )
        return self.weight * torch.cat(sums)


def find_places(indices: Tensor, length: int, config: Any, packing: Any) -> tuple[Tensor, Tensor]:
    """Each token's sequence in its row, and its position in that.

    The indices are into this context-parallel rank's `length` tokens.
    """
    size, rank = 1, 0
    if config.context_parallel_size > 1:
        group = getattr(packing, "cp_group", None) or parallel_state.get_context_parallel_group()
        size, rank = group.size(), group.rank()
    bounds = getattr(packing, "cu_seqlens_q_padded", None)
    bounds = getattr(packing, "cu_seqlens_q", None) if bounds is None else bounds
    if bounds is None:
        starts = torch.arange(2, device=indices.device) * length
    else:
        starts = bounds.flatten().to(indices) // size
    sequence = (torch.searchsorted(starts, indices, right=True) - 1).clamp(0, len(starts) - 2)
    within = indices - starts[sequence]
    if size == 1:
        return sequence, within
    # A context-parallel rank has one chunk from each end of a sequence.
    chunk = (starts[sequence + 1] - starts[sequence]) // 2
    return sequence, torch.add(
        within, chunk * torch.where(within < chunk, rank, 2 * size - 2 - rank)
    )
