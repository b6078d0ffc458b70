"""The first step at which any rank's record departs from the reference's."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import numpy
from numpy.typing import NDArray

TOLERANCES = (1e-4, 1e-3)  # relative, for a whole tensor: at the first step, and later
MOST_NAMED = 4


class Values(NamedTuple):
    """A rank's part of a whole tensor."""

    key: str
    indices: NDArray[numpy.int64]  # in the flattened whole
    values: NDArray[numpy.float64]


class Step(NamedTuple):
    losses: list[tuple[float, int]]  # of each micro batch: the sum, and the tokens
    gradients: list[Values]
    norm: float
    weights: list[Values]


class Record(NamedTuple):
    steps: list[Step]
    hits: list[str]


def first_difference(ranks: Sequence[Record], reference: Record) -> str | None:
    for number, right in enumerate(reference.steps):
        seen = [rank.steps[number] for rank in ranks]
        found = list(dict.fromkeys(_differences(seen, right, TOLERANCES[number > 0])))
        if found:
            more = f"; and {len(found) - MOST_NAMED} more" if len(found) > MOST_NAMED else ""
            return f"step {number + 1}: {'; '.join(found[:MOST_NAMED])}{more}"
    return None


def _differences(seen: Sequence[Step], right: Step, tolerance: float) -> Iterator[str]:
    def mean_loss(steps: Sequence[Step]) -> float:
        total, tokens = numpy.sum([loss for step in steps for loss in step.losses], 0)
        return float(total / tokens)

    # Each comparison is written so that a NaN fails it.
    if not abs(mean_loss(seen) / mean_loss([right]) - 1) <= tolerance:
        yield f"the loss is {mean_loss(seen):.6g}, not {mean_loss([right]):.6g}"
    yield from _tensors("gradient", [s.gradients for s in seen], right.gradients, tolerance)
    for step in seen:
        if not abs(step.norm / right.norm - 1) <= tolerance:
            yield f"the gradient norm is {step.norm:.6g}, not {right.norm:.6g}"
    yield from _tensors("value", [step.weights for step in seen], right.weights, tolerance)


def _tensors(
    what: str, ranks: list[list[Values]], right: list[Values], tolerance: float
) -> Iterator[str]:
    wholes: dict[str, NDArray[numpy.float64]] = {}
    for key, indices, values in right:
        size = 1 + max(part.indices.max() for part in right if part.key == key)
        wholes.setdefault(key, numpy.zeros(size))[indices] = values
    # A tensor that is zero but for rounding, as a key's bias, is measured against the others.
    floor = 1e-3 * max(numpy.linalg.norm(whole) for whole in wholes.values())
    unseen = {key: numpy.ones(len(whole), bool) for key, whole in wholes.items()}
    worst: dict[str, tuple[float, int]] = {}
    for rank, pieces in enumerate(ranks):
        for key, indices, values in pieces:
            unseen[key][indices] = False
            error = numpy.linalg.norm(values - wholes[key][indices])
            error /= max(numpy.linalg.norm(wholes[key]), floor)
            if not error <= tolerance:
                worst[key] = max(
                    worst.get(key, (0.0, 0)), (float(numpy.nan_to_num(error, nan=numpy.inf)), rank)
                )
    for key, (error, rank) in sorted(worst.items(), key=lambda item: -item[1][0]):
        yield f"the {what} of {key} is off by {error:.1%} on rank {rank}"
    yield from (f"no rank has all the {what} of {key}" for key in unseen if unseen[key].any())
