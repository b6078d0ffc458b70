"""Where any rank's record departs from the reference's."""

from __future__ import annotations

from typing import NamedTuple, Sequence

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
    left_alone: list[str]


class Deviation(NamedTuple):
    size: float  # relative; infinite for a NaN or a missing value
    text: str


def first_difference(ranks: Sequence[Record], reference: Record) -> str | None:
    """For fp32, in which right layouts agree to a few roundings."""
    for number in range(len(reference.steps)):
        found = _deviations(ranks, reference, number).values()
        wrong = [each for each in found if each.size > TOLERANCES[number > 0]]
        if wrong:
            return f"step {number + 1}: {_name_the_first(wrong)}"
    return None


def lasting_difference(
    ranks: Sequence[Record], reference: Record, other_precision: Record
) -> str | None:
    """For bf16 and TF32, in which no fixed tolerance works, because rounding can reroute a token.

    A quantity's noise is its distance between one rank in bf16 and in fp32, and at least the
    median of all. It is wrong if it is off by twice its noise at every step.
    """
    wrong_by_step = []
    for number in range(len(reference.steps)):
        noise = _deviations([other_precision], reference, number)
        floor = numpy.median([each.size for name, each in noise.items() if "gradient" in name])
        found = _deviations(ranks, reference, number)
        wrong_by_step.append(
            {
                name: each
                for name, each in found.items()
                if each.size > 2 * max(noise[name].size, floor)
            }
        )
    first, *later = wrong_by_step
    lasting = [each for name, each in first.items() if all(name in step for step in later)]
    return f"every step: {_name_the_first(lasting)}" if lasting else None


def _name_the_first(deviations: list[Deviation]) -> str:
    named = "; ".join(each.text for each in deviations[:MOST_NAMED])
    more = len(deviations) - MOST_NAMED
    return f"{named}; and {more} more" if more > 0 else named


def _deviations(ranks: Sequence[Record], reference: Record, number: int) -> dict[str, Deviation]:
    """Of the worst rank, for each quantity, in the order in which a step computes them."""
    seen, right = [rank.steps[number] for rank in ranks], reference.steps[number]
    norms = [_of_number("the gradient norm", step.norm, right.norm) for step in seen]
    return {
        "loss": _of_number("the loss", _mean_loss(seen), _mean_loss([right])),
        **_of_tensors("gradient", [step.gradients for step in seen], right.gradients),
        "norm": max(norms),
        **_of_tensors("value", [step.weights for step in seen], right.weights),
    }


def _mean_loss(steps: Sequence[Step]) -> float:
    total, tokens = numpy.sum([loss for step in steps for loss in step.losses], 0)
    return float(total / tokens)


def _of_number(what: str, seen: float, right: float) -> Deviation:
    size = numpy.nan_to_num(abs(seen / right - 1), nan=numpy.inf)
    return Deviation(float(size), f"{what} is {seen:.6g}, not {right:.6g}")


def _of_tensors(what: str, ranks: list[list[Values]], right: list[Values]) -> dict[str, Deviation]:
    """The furthest off comes first."""
    wholes: dict[str, NDArray[numpy.float64]] = {}
    for key, indices, values in right:
        size = 1 + max(part.indices.max() for part in right if part.key == key)
        wholes.setdefault(key, numpy.zeros(size))[indices] = values
    # A tensor that is zero but for rounding, as a key's bias, is measured against the others.
    floor = 1e-3 * max(numpy.linalg.norm(whole) for whole in wholes.values())
    unseen = {key: numpy.ones(len(whole), bool) for key, whole in wholes.items()}
    found: dict[str, list[Deviation]] = {key: [] for key in wholes}
    for rank, pieces in enumerate(ranks):
        for key, indices, values in pieces:
            unseen[key][indices] = False
            error = numpy.linalg.norm(values - wholes[key][indices])
            error /= max(numpy.linalg.norm(wholes[key]), floor)
            text = f"the {what} of {key} is off by {error:.1%} on rank {rank}"
            found[key].append(Deviation(float(numpy.nan_to_num(error, nan=numpy.inf)), text))
    for key in unseen:
        if unseen[key].any():
            found[key].append(Deviation(numpy.inf, f"no rank has all the {what} of {key}"))
    worst = {f"{what} of {key}": max(deviations) for key, deviations in found.items()}
    return dict(sorted(worst.items(), key=lambda item: -item[1].size))
