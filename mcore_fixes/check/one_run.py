"""What one run shows by itself."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from typing import Iterator

import numpy as np

from ..engine.ranks import format_ranks
from ..record.files import FORWARD, GRADIENT, LOSS, TRAINABLE, UPDATE, WEIGHT
from . import names, patterns
from .assembling import AssembledStep, Whole
from .result import NO_GRADIENT, NORM, NOT_FINITE, REPLICAS, Finding, NotChecked

# Copies are usually the same to the bit. But two DP groups may add in different orders.
REPLICA_TOLERANCES = {32: 1e-4, 16: 2e-2}  # by the tensor's bits
MOST_MASKED_TOKENS = 200  # in a record that counts masked tokens too, so few may all be masked
SMALLEST_SHARE = 1e-2  # of the median gradient's norm; a smaller one may be zero but for rounding


def _finding(kind: str, step: AssembledStep, tensor: Whole | None, quantity: str) -> Finding:
    return Finding(kind, tensor.name if tensor else None, step.id.number, step.id.model, quantity)


def all_was_recorded(step: AssembledStep) -> Iterator[NotChecked]:
    model = step.id.model
    for name, reason in step.unplaced.items():
        yield NotChecked(model, name, f"They were not recorded, because {reason}.")
    for tensor in step.tensors:
        if tensor.role == TRAINABLE and GRADIENT not in tensor.sketches:
            reason = "They are trainable, but the optimizer does not hold all of their values."
            yield NotChecked(model, tensor.name, reason)
        if not tensor.weight_bits:
            yield NotChecked(model, tensor.name, "Their weights are quantized, and were not read.")


def find_not_finite(step: AssembledStep) -> list[Finding]:
    """Only in the first quantity that is, since the later ones follow from it."""
    for quantity in (WEIGHT, GRADIENT, UPDATE):
        norms = step.copies[quantity].largest_norms
        wrong = [each for each in step.tensors if not np.isfinite(norms[each.shards]).all()]
        if wrong:
            findings = [_finding(NOT_FINITE, step, tensor, quantity) for tensor in wrong]
            blocks = (
                n
                for (n, which), b in step.blocks.items()
                if which == FORWARD and not math.isfinite(b.sizes)
            )
            if first := next(blocks, None):
                findings[0].detail = f"In the forward pass it starts at {first}."
            return findings
    if step.loss is not None and not math.isfinite(step.loss):
        return [_finding(NOT_FINITE, step, None, LOSS)]
    if not all(map(math.isfinite, step.norms.values())):
        return [_finding(NOT_FINITE, step, None, NORM)]
    return []


def replicas_agree(step: AssembledStep) -> Iterator[Finding]:
    unequal = _list_unequal_copies(step, (WEIGHT, GRADIENT))
    findings = [_describe_copies(step, *each) for each in unequal]
    patterns.name_cause(findings, step, [each for each in step.tensors if each.gradient_squares])
    yield from findings


def _list_unequal_copies(
    step: AssembledStep, quantities: tuple[str, ...]
) -> Iterator[tuple[Whole, str, int, float, float]]:
    """With the shard whose copies are furthest apart, how far that is, and what is allowed."""
    squares = [each.gradient_squares for each in step.tensors if each.gradient_squares > 0]
    floors = {
        WEIGHT: 1e-30,
        GRADIENT: SMALLEST_SHARE * math.sqrt(statistics.median(squares or [1])),
    }
    distances = {
        q: step.copies[q].largest_gaps / np.maximum(step.copies[q].largest_norms, floors[q])
        for q in quantities
    }
    for tensor in step.tensors:
        for quantity in quantities:
            bits = tensor.weight_bits if quantity == WEIGHT else tensor.gradient_bits
            allowed = REPLICA_TOLERANCES[32 if bits >= 32 else 16]
            shard = max(tensor.shards, key=distances[quantity].__getitem__)
            if distances[quantity][shard] > allowed:
                yield tensor, quantity, shard, float(distances[quantity][shard]), allowed


def _describe_copies(
    step: AssembledStep, tensor: Whole, quantity: str, shard: int, distance: float, allowed: float
) -> Finding:
    finding = _finding(REPLICAS, step, tensor, quantity)
    near, far = step.copies[quantity].list_holders(shard)
    finding.distance, finding.allowed, finding.ranks = distance, allowed, sorted({*near, *far})
    finding.detail = f"The copy on {format_ranks(far)} is not that on {format_ranks(near)}."
    return finding


def norm_is_true(step: AssembledStep) -> Iterator[Finding | NotChecked]:
    trainable = [each for each in step.tensors if each.role == TRAINABLE and each.is_in_norm]
    if not any(step.norms.values()) and not step.header.settings.get("clip_grad"):
        yield NotChecked(step.id.model, None, "The optimizer computed no gradient norm.")
        return
    # The optimizer adds the squares in fp32, and loses more of them in a larger tensor.
    largest = max((math.prod(each.shape) / len(each.shards) for each in trainable), default=0)
    finding = _finding(NORM, step, None, NORM)
    allowed = finding.allowed = 1e-5 + 2**-22 * math.sqrt(largest)
    low, high = min(step.norms.values(), default=0), max(step.norms.values(), default=0)
    true_norm = math.sqrt(sum(each.gradient_squares for each in trainable))
    is_known = not step.unplaced and all(GRADIENT in each.sketches for each in trainable)
    if high - low > allowed * high:
        first = next(iter(step.norms.values()))
        finding.ranks = sorted(rank for rank, norm in step.norms.items() if norm != first)
        finding.detail = f"The ranks clip by different norms, from {low:.6g} to {high:.6g}."
        yield finding
    elif not (is_known and step.norms) or any(_list_unequal_copies(step, (GRADIENT,))):
        reason = "The gradient norm was not checked, since the whole gradient is not known."
        yield NotChecked(step.id.model, None, reason)
    elif abs(high - true_norm) > allowed * true_norm:
        finding.scale = high / true_norm if true_norm else None
        finding.detail = f"The optimizer used {high:.6g}, and the gradient's is {true_norm:.6g}."
        yield finding


CHECKS = (all_was_recorded, replicas_agree, norm_is_true)


class MissingGradients:
    """The tensors whose gradient is zero at every step of one attempt."""

    def __init__(self, first: AssembledStep) -> None:
        self.id = first.id
        self.waiting = [each.name for each in first.tensors if GRADIENT in each.sketches]
        self.trained: set[str] = set()
        self.tokens: Counter[tuple[str, int]] = Counter()  # by the block and the expert
        self.counts_masked_tokens = False
        self.layers_with_zeros: set[str] = set()

    def add(self, step: AssembledStep) -> None:
        norms = step.copies[GRADIENT].largest_norms
        self.trained.update(
            t.name for t in step.tensors if t.gradient_squares or norms[t.shards].any()
        )
        for block, counts in step.routed.items():
            self.tokens.update({(block, expert): n for expert, n in enumerate(counts[-1])})
            self.counts_masked_tokens |= len(counts) == 1
        # As LoRA's second matrix: while it is zero, the first one rightly has no gradient.
        self.layers_with_zeros = {
            names.find_layer(each.name)
            for each in step.tensors
            if each.name in self.trained and len(each.shape) > 1
            if WEIGHT in each.sketches and not each.sketches[WEIGHT].any()
        }

    def finish(self) -> Iterator[Finding | NotChecked]:
        blocks_with_tokens = {match[1] for match in map(names.EXPERT.match, self.trained) if match}
        for name in (each for each in self.waiting if each not in self.trained):
            expert = names.EXPERT.match(name)
            tokens = self.tokens.get((expert[1], int(expert[2]))) if expert else None
            has_trained_neighbours = expert and expert[1] in blocks_with_tokens
            may_be_masked = tokens is None or (
                self.counts_masked_tokens and tokens <= MOST_MASKED_TOKENS
            )
            if tokens == 0:
                continue
            if may_be_masked and has_trained_neighbours:
                reason = (
                    "They got no gradient, which is right if their expert's few tokens are masked."
                )
                yield NotChecked(self.id.model, name, reason)
            elif names.find_layer(name) in self.layers_with_zeros:
                reason = (
                    "They got no gradient, which is right while another weight of their layer is "
                    "zero, as in a new LoRA adapter. Record a later step too."
                )
                yield NotChecked(self.id.model, name, reason)
            else:
                yield Finding(NO_GRADIENT, name, self.id.number, self.id.model, GRADIENT)
