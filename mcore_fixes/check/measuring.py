"""How far one step of a run is from the reference's. Nothing here knows a threshold."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Iterator, NamedTuple

import numpy as np

from ..record.files import BACKWARD, FORWARD, ROUTING, SHARPNESSES, name_in_any_spec
from .assembling import AssembledStep, BlockSketch, Whole

if TYPE_CHECKING:
    from ..record.files import Array

SATURATED = 0.6  # from this share of lost correlation on, a sketch says only "at least"


class Deviation(NamedTuple):
    """Of a vector from its reference. All three are relative to the reference's norm."""

    distance: float
    scale: float
    scatter: float  # the part of the distance that no scale explains


class BlockDistance(NamedTuple):
    """Of what a block adds, token by token. The directions are of vectors of length 1."""

    name: str
    which_pass: str
    has_same_tokens: bool  # whether the same tokens get a gradient; if not, the rest means nothing
    tokens: tuple[float, float]  # in the run, and in the reference
    direction: float  # the rms error
    typical: float  # the same with each token's error capped, so that a few do not decide it
    changed: float  # the share of the tokens that differ by about 1% or more, if none is repeated
    moved: float  # of a router: the least share of the tokens that explains its experts' loads
    size: float  # the logarithm of the mean ratio of the tokens' lengths
    weighted: float  # the error in direction, with long tokens weighing more
    gain: float  # in the backward pass: the size of what it adds, over that of what it gets


class Repeats(NamedTuple):
    """Sequences that begin alike, as with one prompt, have the same tokens at the same places.

    Rounding treats all k copies of a token alike, and they weigh k squared in a sketch.
    """

    copies: float = 1  # of the average token
    sequences: float = 0  # and so the most copies of any token
    heaviest: float = 0  # the largest share of a sketch that one token's copies can make up


def measure_repeats(step: AssembledStep) -> Repeats:
    """By the sharpest sketches of the MLPs' outputs, in which only equal tokens add up."""
    blocks = [
        block
        for (name, which_pass), block in step.blocks.items()
        if which_pass == FORWARD and name.endswith(".mlp") and block.tokens
    ]
    if not blocks:
        return Repeats()
    angles = blocks[0].waves.shape[1] // 2
    energies = [np.square(block.waves[-1]).sum() / (angles * block.tokens) for block in blocks]
    copies = max(float(np.mean(energies)), 1)
    # A token has at most one copy in each sequence. And all copies together show in the energy,
    # which we know to within two standard errors.
    by_sequences = step.sequences**2 / (copies * max(block.tokens for block in blocks))
    by_energy = 1 - 1 / copies + 2 / math.sqrt(angles * len(blocks))
    return Repeats(copies, step.sequences, min(by_sequences, by_energy))


def compare(vector: Array, reference: Array, floor: float = 0) -> Deviation:
    """A reference that is smaller than `floor` counts as that large."""
    size = max(float(np.linalg.norm(reference)), floor)
    gap = float(np.linalg.norm(vector - reference))
    if size == 0:
        return Deviation(float(gap > 0), scale=1.0, scatter=float(gap > 0))
    along = float((vector - reference) @ reference) / size**2
    return Deviation(gap / size, 1 + along, math.sqrt(max((gap / size) ** 2 - along**2, 0)))


def pair_tensors(step: AssembledStep, other: AssembledStep) -> list[tuple[Whole, Whole | None]]:
    others = {name_in_any_spec(each.name): each for each in other.tensors}
    return [(tensor, others.get(name_in_any_spec(tensor.name))) for tensor in step.tensors]


def measure_blocks(step: AssembledStep, reference: AssembledStep) -> Iterator[BlockDistance]:
    """In the order in which a step computes them: forward, and then backward."""
    keys = [key for key in step.blocks if key in reference.blocks]
    forward = [key for key in keys if key[1] != BACKWARD]
    for key in (*forward, *(key for key in reversed(keys) if key[1] == BACKWARD)):
        if step.blocks[key].tokens or reference.blocks[key].tokens:
            moved = _count_moved(step, reference, key[0]) if key[1] == ROUTING else 0
            yield _measure_block(*key, step.blocks[key], reference.blocks[key], moved)


def _count_moved(step: AssembledStep, reference: AssembledStep, block: str) -> float:
    own, other = (each.routed.get(block, np.zeros((1, 0)))[-1] for each in (step, reference))
    return float(np.abs(own - other).sum()) / 2 if own.shape == other.shape else 0


def _measure_block(
    name: str, which: str, own: BlockSketch, other: BlockSketch, moved: float
) -> BlockDistance:
    tokens = max(own.tokens, other.tokens)
    gaps = np.square(own.waves - other.waves).sum(1)
    # Tokens that are alike add up to more than their number, and so do their errors.
    of_unlike_tokens = tokens * own.waves.shape[1]
    energies = np.maximum((np.square(own.waves) + np.square(other.waves)).sum(1), of_unlike_tokens)
    shares = gaps / energies
    direction = _estimate_error(shares[:2])
    return BlockDistance(
        name,
        which,
        has_same_tokens=bool(np.allclose(own[:2], other[:2], rtol=1e-12, atol=0)),
        tokens=(own.tokens, other.tokens),
        direction=direction,
        typical=_estimate_error(shares),
        changed=float(gaps[-1] / of_unlike_tokens),
        moved=moved / tokens,
        size=float(own.sizes - other.sizes) / tokens,
        weighted=compare(_normalize(own.weighted), _normalize(other.weighted)).distance,
        gain=math.exp(other.sizes / tokens) if which == BACKWARD else 1.0,
    )


def _estimate_error(shares: Array) -> float:
    """By the sharpest sketch that still tells it.

    An error of e leaves a correlation of exp(-(sharpness * e)**2 / 2) between two tokens' waves.
    """
    error = 0.0
    for sharpness, share in zip(SHARPNESSES, shares):
        found = math.sqrt(-2 * math.log(1 - min(share, SATURATED))) / sharpness
        if not share < SATURATED:
            return max(error, found)
        error = found
    return error


def _normalize(vector: Array) -> Array:
    return vector / (float(np.linalg.norm(vector)) or 1)
