"""What one run shows by itself."""

from __future__ import annotations

import math
import re
import statistics
from typing import Iterator, Sequence

from ..engine.ranks import format_ranks
from ..record.files import TRAINABLE
from . import vectors
from .assembling import AssembledStep, Whole
from .result import (
    GRADIENT,
    LOSS,
    NO_GRADIENT,
    NORM,
    NOT_FINITE,
    REPLICAS,
    UPDATE,
    WEIGHT,
    Finding,
    NotChecked,
)

# Copies are usually the same to the bit. But two DP groups may add in different orders.
REPLICA_TOLERANCES = {32: 1e-4, 16: 2e-2}  # by the tensor's bits
NORM_TOLERANCE = 1e-5  # right runs agree to 1e-7, in any precision
MOST_MASKED_TOKENS = 200  # so few of an expert's tokens may all lie outside the loss mask
SMALLEST_SHARE = 1e-2  # of the median gradient's norm; a smaller one may be zero but for rounding
EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.")
LAYER = re.compile(r".*?layers\.\d+\.")


def check(steps: Sequence[AssembledStep]) -> Iterator[Finding | NotChecked]:
    """The steps are those of one model, without those that the loss scaler skipped."""
    for step in steps:
        yield from _list_unchecked(step)
        not_finite = list(_find_not_finite(step))
        if not_finite:
            yield from not_finite
            return  # all that follows is NaN too
        replicas = list(_compare_replicas(step))
        yield from replicas
        yield from _check_norm(step, has_one_gradient=all(f.quantity != GRADIENT for f in replicas))
    yield from _find_missing_gradients(steps)


def find_median_norm(step: AssembledStep) -> float:
    squares = [each.gradient_squares for each in step.tensors if each.gradient_squares > 0]
    return math.sqrt(statistics.median(squares)) if squares else 0.0


def _finding(kind: str, step: AssembledStep, tensor: Whole | None, quantity: str) -> Finding:
    return Finding(kind, tensor.name if tensor else None, step.id.number, step.id.model, quantity)


def _list_unchecked(step: AssembledStep) -> Iterator[NotChecked]:
    model = step.id.model
    for name, reason in step.unplaced.items():
        yield NotChecked(model, name, f"They were not recorded, because {reason}.")
    for tensor in step.tensors:
        if tensor.role == TRAINABLE and tensor.gradient is None:
            reason = "They are trainable, but the optimizer does not hold all of their values."
            yield NotChecked(model, tensor.name, reason)
        if not tensor.weight_bits:
            yield NotChecked(model, tensor.name, "Their weights are quantized, and were not read.")


def _find_not_finite(step: AssembledStep) -> Iterator[Finding]:
    """Only in the first quantity that is, since the later ones follow from it."""
    for quantity in (WEIGHT, GRADIENT, UPDATE):
        wrong = [tensor for tensor in step.tensors if not _is_finite(tensor, quantity)]
        if wrong:
            yield from (_finding(NOT_FINITE, step, tensor, quantity) for tensor in wrong)
            return
    if step.loss is not None and not math.isfinite(step.loss):
        yield _finding(NOT_FINITE, step, None, LOSS)
    elif not all(map(math.isfinite, step.norms.values())):
        yield _finding(NOT_FINITE, step, None, NORM)


def _is_finite(tensor: Whole, quantity: str) -> bool:
    whole = {WEIGHT: tensor.weights, GRADIENT: tensor.gradient, UPDATE: tensor.update}[quantity]
    copies = [each.other.sketch for each in tensor.mismatches if each.quantity == quantity]
    return all(map(vectors.is_finite, [whole or [], *copies]))


def _compare_replicas(step: AssembledStep) -> Iterator[Finding]:
    floors = {WEIGHT: 0.0, GRADIENT: SMALLEST_SHARE * find_median_norm(step)}
    for tensor in step.tensors:
        worst: dict[str, Finding] = {}
        for quantity, bits, first, other in tensor.mismatches:
            floor = max(floors[quantity], vectors.norm(other.sketch))
            distance = vectors.compare(other.sketch, first.sketch, floor).distance
            known = worst[quantity].distance if quantity in worst else None
            if distance > (known or REPLICA_TOLERANCES[32 if bits >= 32 else 16]):
                finding = worst[quantity] = _finding(REPLICAS, step, tensor, quantity)
                finding.distance, finding.ranks = distance, sorted({*first.ranks, *other.ranks})
                sides = (format_ranks(sorted(set(copy.ranks))) for copy in (other, first))
                finding.detail = "The copy on {} is not that on {}.".format(*sides)
        yield from worst.values()


def _check_norm(step: AssembledStep, has_one_gradient: bool) -> Iterator[Finding | NotChecked]:
    trainable = [each for each in step.tensors if each.role == TRAINABLE and each.is_in_norm]
    if not any(step.norms.values()) and not step.header.settings.get("clip_grad"):
        yield NotChecked(step.id.model, None, "The optimizer computed no gradient norm.")
        return
    finding = _finding(NORM, step, None, NORM)
    low, high = min(step.norms.values(), default=0), max(step.norms.values(), default=0)
    true_norm = math.sqrt(sum(each.gradient_squares for each in trainable))
    is_known = not step.unplaced and all(each.gradient is not None for each in trainable)
    if high - low > NORM_TOLERANCE * high:
        finding.ranks = sorted(rank for rank, norm in step.norms.items() if norm != step.norms[0])
        finding.detail = f"The ranks clip by different norms, from {low:.6g} to {high:.6g}."
        yield finding
    elif not (is_known and has_one_gradient and step.norms):
        reason = "The gradient norm was not checked, since the whole gradient is not known."
        yield NotChecked(step.id.model, None, reason)
    elif abs(high - true_norm) > NORM_TOLERANCE * true_norm:
        finding.scale = high / true_norm if true_norm else None
        finding.detail = f"The optimizer used {high:.6g}, and the gradient's is {true_norm:.6g}."
        yield finding


def _find_missing_gradients(steps: Sequence[AssembledStep]) -> Iterator[Finding | NotChecked]:
    """Those that are zero at every step."""
    step = steps[0]
    trained = {each.name for s in steps for each in s.tensors if _has_gradient_somewhere(each)}
    layers_with_tokens = {match[1] for match in map(EXPERT.match, trained) if match}
    # As LoRA's second matrix: while it is zero, the first one rightly has no gradient.
    layers_with_zeros = {
        _find_layer(each.name)
        for each in steps[-1].tensors
        if each.name in trained and len(each.shape) > 1 and each.weights and not any(each.weights)
    }
    for tensor in step.tensors:
        if tensor.gradient is None or tensor.name in trained:
            continue
        expert = EXPERT.match(tensor.name)
        tokens = _count_tokens(steps, expert[1], int(expert[2])) if expert else None
        has_trained_neighbours = expert and expert[1] in layers_with_tokens
        if tokens == 0 or (tokens is None and has_trained_neighbours):
            continue
        if tokens and tokens <= MOST_MASKED_TOKENS and has_trained_neighbours:
            reason = "They got no gradient, which is right if their expert's few tokens are masked."
            yield NotChecked(step.id.model, tensor.name, reason)
        elif _find_layer(tensor.name) in layers_with_zeros:
            reason = (
                "They got no gradient, which is right while another weight of their layer is zero, "
                "as in a new LoRA adapter. Record a later step too."
            )
            yield NotChecked(step.id.model, tensor.name, reason)
        else:
            yield _finding(NO_GRADIENT, step, tensor, GRADIENT)


def _has_gradient_somewhere(tensor: Whole) -> bool:
    copies_differ = any(each.quantity == GRADIENT for each in tensor.mismatches)
    return bool(tensor.gradient_squares) or copies_differ


def _count_tokens(steps: Sequence[AssembledStep], layer: str, expert: int) -> float | None:
    """None if the routing was not seen."""
    counts = [step.routing.get(f"{layer}.router.weight", []) for step in steps]
    return sum(each[expert] for each in counts) if all(expert < len(c) for c in counts) else None


def _find_layer(name: str) -> str:
    match = LAYER.match(name)
    return match[0] if match else ""
