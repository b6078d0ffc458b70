"""One step of a run beside the reference's, measured once for all checks of two runs."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from typing import TYPE_CHECKING, Iterator, NamedTuple

import numpy as np

from ..record.files import BACKWARD, GRADIENT, TRAINABLE, WEIGHT
from . import measuring, names
from .assembling import AssembledStep, Whole
from .measuring import Deviation
from .noise import ROUNDINGS, Noise
from .result import DIFFERS, Finding, NotChecked

if TYPE_CHECKING:
    from ..record.files import Array

SMALLEST_SHARE = 0.03  # of the median gradient's norm; a smaller one may be zero but for rounding
FEWEST_TOKENS = 8  # of an expert that is judged in noise; one token can dominate fewer
WITHOUT_BLOCKS = 6  # times the rounding is about what 30 layers of a real model gather in 16 bits
MOST_WITHOUT_BLOCKS = 0.1
SAME = 1e-5  # two sketches of the same weights lie no further apart


class Gradient(NamedTuple):
    tensor: Whole
    other: Whole
    found: Deviation
    noise: float  # of its block, and of what else can rightly move it


class Pair:
    def __init__(self, step: AssembledStep, reference: AssembledStep) -> None:
        self.step, self.reference = step, reference
        precisions = step.header.precision, reference.header.precision
        self.precision = max(precisions, key=ROUNDINGS.__getitem__)
        self.tensors = [(t, other) for t, other in measuring.pair_tensors(step, reference) if other]
        self.distances = list(measuring.measure_blocks(step, reference))
        self.has_blocks = any(
            each.which_pass == BACKWARD and names.find_layer(each.name) for each in self.distances
        )
        drifts, self._largest_drifts = self._measure_drifts()
        is_hybrid = any(map(step.header.settings.get, ("mamba", "gated_delta_net")))
        have_parted = max(drifts.values(), default=0) > SAME
        repeats = measuring.measure_repeats(reference)
        self.noise = Noise(self.precision, have_parted, is_hybrid, repeats)
        comparable = (each for each in self.distances if each.has_same_tokens)
        self.blocks = list(self.noise.judge(comparable, drifts, self._find_topk()))
        if not self.has_blocks:
            self._assume_noise(max(drifts.values(), default=0))
        self.gradients = list(self._measure_gradients())

    def finding(self, name: str | None, quantity: str, **facts: float | str) -> Finding:
        finding = Finding(DIFFERS, name, self.step.id.number, self.step.id.model, quantity)
        vars(finding).update(facts)
        return finding

    def not_checked(self, name: str | None, reason: str) -> NotChecked:
        return NotChecked(self.step.id.model, name, reason)

    def list_sketches(self, quantity: str) -> Iterator[tuple[Whole, Whole, Array, Array]]:
        for tensor, other in self.tensors:
            if quantity in tensor.sketches and quantity in other.sketches:
                yield tensor, other, tensor.sketches[quantity], other.sketches[quantity]

    def _measure_drifts(self) -> tuple[dict[str, float], dict[str, float]]:
        """By the block: how far apart all of its matrices are, and the one that is furthest."""
        by_block = defaultdict(list)
        for tensor, _, weights, right in self.list_sketches(WEIGHT):
            if len(tensor.shape) > 1 and right.any():
                norms = np.linalg.norm([weights - right, right], axis=1)
                by_block[names.find_block(tensor.name)].append(norms)
        together = {b: float(np.divide(*np.linalg.norm(n, axis=0))) for b, n in by_block.items()}
        return together, {b: max(gap / norm for gap, norm in n) for b, n in by_block.items()}

    def _find_topk(self) -> int:
        return int(self.step.header.settings.get("moe_router_topk") or 1)

    def _assume_noise(self, drift: float) -> None:
        """Without the blocks, the precision and the experts' counts have to tell the noise."""
        factor = 1 if self.precision == "fp32" else WITHOUT_BLOCKS
        self.noise.direction = max(self.noise.direction, factor * self.noise.rounding, 2 * drift)
        if self.precision != "fp32":  # a deeper or a hybrid model gathers more
            sketches = self.list_sketches(GRADIENT)
            scatters = [measuring.compare(own, right).scatter for *_, own, right in sketches]
            usual = min(statistics.median(scatters or [0]), MOST_WITHOUT_BLOCKS)
            self.noise.direction = max(self.noise.direction, usual)
        for block, counts in self.step.routed.items():
            others = self.reference.routed.get(block)
            if others is not None and len(others[0]) == len(counts[0]) and counts[0].any():
                # Moves in and out of an expert cancel like a random walk, so we square the changes.
                moved = float(np.square(counts[0] - others[0]).sum())
                if self.precision != "fp32" or moved <= FEWEST_TOKENS + 1e-3 * counts[0].sum():
                    self.noise.rerouted[block] = share = min(moved / counts[0].sum(), 1)
                    self.noise.add_rerouting(share, counts[0].sum())
        self.noise.of_loss = max(self.noise.size, drift)

    def _measure_gradients(self) -> Iterator[Gradient]:
        """In backward order."""
        squares = [t.gradient_squares for t in self.reference.tensors if t.gradient_squares > 0]
        floor = SMALLEST_SHARE * math.sqrt(statistics.median(squares or [0]))
        for tensor, other, gradient, right in self.list_sketches(GRADIENT):
            if tensor.role == TRAINABLE and (tensor.gradient_squares or other.gradient_squares):
                found = measuring.compare(gradient, right, floor)
                yield Gradient(tensor, other, found, self._find_noise(tensor.name))

    def _find_noise(self, name: str) -> float:
        block = names.find_block(name)
        measured = self.noise.at if self.has_blocks else {}
        at_the_end = max(self.noise.direction, self.noise.of_weights)
        noise = max(measured.get(block, at_the_end), self._largest_drifts.get(block, 0))
        if ".router." in name:  # whose gradient is the small rest of a sum that cancels
            return max(noise, math.sqrt(self.noise.rerouted.get(block, 0)))
        expert = names.EXPERT.match(name)
        if not expert:
            return noise
        loads = [each.routed.get(expert[1], [()])[-1] for each in (self.step, self.reference)]
        if int(expert[2]) >= min(map(len, loads)):  # the routing was not seen
            return noise
        tokens, most = sorted(each[int(expert[2])] for each in loads)
        rerouted = self.noise.rerouted.get(expert[1], 0)
        is_exact = self.precision == "fp32" and not self.noise.rerouted_tokens
        if tokens < FEWEST_TOKENS and not is_exact:
            return math.inf
        # If k of the n tokens behind a gradient change, it moves by about the root of k / n.
        if not rerouted:
            return noise
        return max(noise, math.sqrt(max(rerouted, max(most - tokens, 1) / max(tokens, 1))) / 2)
