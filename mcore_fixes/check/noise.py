"""How far rounding alone can move a block, and so what counts as a difference.

The noise starts at what the precision rounds away. From there on it is the largest distance of any
block that ran earlier and passed. It never comes from the block that is being judged.
"""

from __future__ import annotations

import math
from typing import Iterable, Iterator, Mapping

from ..record.files import BACKWARD, LOSS, ROUTING
from .measuring import BlockDistance, Repeats
from .names import find_layer
from .result import JudgedBlock

MARGIN = 3
RMS_MARGIN = 4  # since a few tokens can decide that measure
# How far two right ways to compute one block lie apart, by the coarser precision of the two runs.
ROUNDINGS = {"fp32": 1e-4, "tf32": 2e-3, "fp16": 2e-3, "bf16": 8e-3, "fp8": 8e-2}
# How much of a token's error the other tokens have too, by whether a recurrent state passes it on.
SHARED = {False: 0.2, True: 0.6}
# How far a token that goes to another expert counts as off, in each of the measures.
REROUTED_DIRECTION, REROUTED_TYPICAL, REROUTED_SIZE = 0.5, 0.15, 0.75


class Noise:
    """Of one step of two runs, as far as their blocks have been judged."""

    def __init__(
        self, precision: str, have_parted: bool, is_hybrid: bool, repeats: Repeats
    ) -> None:
        """Rounding counts twice once the weights have parted, and in a recurrent layer's state."""
        self.rounding = ROUNDINGS[precision] * (1 + have_parted) * (1 + is_hybrid)
        self.direction = self.typical = self.rounding
        self.is_hybrid, self.repeats = is_hybrid, repeats
        self.size = self.rounding / 2
        self.of_loss, self.of_weights = self.size, 0.0
        self.rerouted_tokens = 0.0  # in all layers so far
        self.rerouted: dict[str, float] = {}  # the share of the tokens, by the block
        self.at: dict[str, float] = {}  # by the block: the noise after its backward pass

    def judge(
        self, blocks: Iterable[BlockDistance], drifts: Mapping[str, float], topk: int
    ) -> Iterator[JudgedBlock]:
        """`drifts` says by the block how far the two runs' weights have parted in earlier steps."""
        has_departed = False
        for block in blocks:
            if not has_departed:
                drift = drifts.get(block.name, 0)
                self._raise_to(MARGIN * drift, MARGIN * drift)
                self.size = max(self.size, drift)
            is_router = block.which_pass == ROUTING
            judged = self._judge_router(block, topk) if is_router else self._judge(block)
            has_departed |= judged.departs
            if not has_departed:
                self._take_up(block, topk)
            if block.which_pass == BACKWARD:
                # In a recurrent layer one token's gradient can outweigh all others.
                swayed = 2 * block.weighted if self.is_hybrid else 0
                self.of_weights = max(self.of_weights, self.direction, swayed)
                self.at[block.name] = self.of_weights
            yield judged

    def _judge(self, block: BlockDistance) -> JudgedBlock:
        """It gives whichever measure of direction is nearer to its limit."""
        tokens = self._count_distinct_tokens(block)
        direction, typical = self.direction, self.typical
        # Most of the tokens' errors average out in their mean size. Those that they share do not.
        size = max(self.size, SHARED[self.is_hybrid] * typical)
        # A recurrent state spreads one token's error over its sequence. Attention partly does.
        if self.is_hybrid and block.which_pass != BACKWARD:
            typical = direction
        if block.which_pass == BACKWARD:
            typical = max(typical, direction / 2)
            # A layer rounds twice as often there. And what it adds to a larger gradient is rounded
            # as coarsely as their sum.
            floor = self.rounding * max(2, 1 / block.gain) if find_layer(block.name) else 0
            direction, typical = max(direction, floor), max(typical, floor)
            # The router's own gradient can make a rerouted token's several times as long.
            size = max(size, 2 * REROUTED_SIZE * math.sqrt(self.rerouted_tokens) / tokens)
        measures = [(block.direction, RMS_MARGIN * direction), (block.typical, MARGIN * typical)]
        if (block.name, block.which_pass) == (LOSS, BACKWARD):  # these are the tokens' weights
            measures.append((block.weighted, MARGIN * self.typical))
        distance, allowed = max(measures, key=lambda pair: pair[0] / pair[1])
        allowed_size = MARGIN * max(size, direction / math.sqrt(tokens))
        if self.is_hybrid and block.which_pass == BACKWARD:
            allowed, allowed_size = 2 * allowed, 2 * allowed_size
        scale = math.exp(block.size)
        return JudgedBlock(block.name, block.which_pass, distance, allowed, scale, allowed_size)

    def _judge_router(self, block: BlockDistance, topk: int) -> JudgedBlock:
        """Each of a token's choices flips about as often as its scores are off."""
        tokens = self._count_distinct_tokens(block)
        expected = tokens * max([topk * self.typical, *self.rerouted.values()])
        by_chance = MARGIN * (expected + math.sqrt(expected)) / tokens
        # One more token may flip, with all its copies. They weigh far less in the loads.
        in_sketch = max(1.5 / tokens, self.repeats.heaviest)
        in_loads = max(1.5 / tokens, self.repeats.sequences / max(block.tokens))
        measures = [
            (block.changed / self.repeats.copies, by_chance + in_sketch),
            (block.moved, by_chance + in_loads),
        ]
        share, allowed = max(measures, key=lambda pair: pair[0] / pair[1])
        return JudgedBlock(block.name, ROUTING, min(share, 1), allowed, 1, 0)

    def _count_distinct_tokens(self, block: BlockDistance) -> float:
        return max(max(block.tokens) / self.repeats.copies, 1)

    def _take_up(self, block: BlockDistance, topk: int) -> None:
        tokens = self._count_distinct_tokens(block)
        if block.which_pass == ROUTING:
            # Up to the usual share, these may well be tokens that have no copies.
            usual = min(block.changed, topk * self.typical)
            self.rerouted[block.name] = min(max(block.changed / self.repeats.copies, usual), 1)
            self.add_rerouting(self.rerouted[block.name], tokens)
        else:
            # The rounding of a larger gradient blurs what a block adds, but harms no later block.
            blur = self.rounding / 2 / block.gain if block.which_pass == BACKWARD else 0
            self._raise_to(
                *(math.sqrt(max(d**2 - blur**2, 0)) for d in (block.direction, block.typical))
            )
            self.size = max(self.size, abs(block.size))
        if block.which_pass != BACKWARD:
            self.of_loss = max(self.rounding / 2, self.direction / math.sqrt(tokens))

    def add_rerouting(self, share: float, tokens: float) -> None:
        """A token that has gone to another expert stays off in all later blocks."""
        self.rerouted_tokens += share * tokens
        root = math.sqrt(min(self.rerouted_tokens / tokens, 1))
        self._raise_to(REROUTED_DIRECTION * root, REROUTED_TYPICAL * root)
        self.size = max(self.size, REROUTED_SIZE * root / math.sqrt(tokens))

    def _raise_to(self, direction: float, typical: float) -> None:
        self.typical = max(self.typical, typical)
        self.direction = max(self.direction, direction, typical)
