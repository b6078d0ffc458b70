"""How far rounding alone can move a gradient, and so what counts as a difference.

In fp32 two right runs agree closely, and a fixed tolerance works. In 16 bits they do not, and a
rounded router score sends a token to another expert. But rounding points in a random direction,
and most bugs scale the gradient. So there a gradient is wrong if its scale is further from 1 than
its own scatter allows, or if it is many times further off than the model's other gradients.
"""

from __future__ import annotations

import math
import statistics
from typing import Iterable, Sequence

from .assembling import AssembledStep
from .one_run import EXPERT
from .vectors import Deviation

FP32_TOLERANCES = (1e-3, 1e-2)  # at the first step, and later, when the weights have parted
# The least error of scale that counts, by the coarser precision of the two runs.
LEAST_SCALE_ERRORS = {"fp32": 0.05, "tf32": 0.05, "fp16": 0.1, "bf16": 0.1, "fp8": 0.15}
SCALE_OVER_SCATTER = 1.5
OUTLIER_OVER_MEDIAN = 6
ALL_WRONG = 0.8  # a median distance that rounding does not reach at the first step
# At the first step, if no token is rerouted, rounding usually leaves the median far below this.
SUSPICIOUS_MEDIANS = {"fp32": 0.05, "tf32": 0.05, "fp16": 0.05, "bf16": 0.05, "fp8": 0.2}
BLIND_ABOVE = 0.25  # where even this error of scale would pass, the tensor counts as not checked
FEWEST_TOKENS = 8  # of an expert that is judged in noise; one token can dominate fewer


class Noise:
    """Of one step of two runs."""

    def __init__(
        self, step: AssembledStep, reference: AssembledStep, earlier: Noise | None
    ) -> None:
        precisions = step.header.precision, reference.header.precision
        self.precision = max(precisions, key=list(LEAST_SCALE_ERRORS).index)
        self.is_first = earlier is None
        self.tokens = {  # by the router: each expert's, in the run that gave it fewer
            name: list(map(min, counts, reference.routing[name]))
            for name, counts in step.routing.items()
            if len(counts) == len(reference.routing.get(name, ()))
        }
        # Moves in and out of an expert cancel like a random walk, so we square the net changes.
        self.rerouted = {
            name: math.dist(step.routing[name], reference.routing[name]) ** 2
            for name in self.tokens
        }
        shares = [moved / max(sum(self.tokens[name]), 1) for name, moved in self.rerouted.items()]
        self.rerouted_share = max(shares, default=0.0)
        was_exact = earlier is None or earlier.is_exact
        self.is_exact: bool = self.precision == "fp32" and was_exact and not self._may_reroute(step)
        self.median = self.experts_median = Deviation(0, 1, 0)

    def _may_reroute(self, step: AssembledStep) -> bool:
        """In fp32 rounding reroutes a rare token. More than that is a difference in itself."""
        if step.header.settings.get("num_experts") and not self.rerouted:
            return True  # the routing was not seen
        for tensor in reversed(step.tensors):
            if self.rerouted.get(tensor.name):
                return self.rerouted[tensor.name] <= 8 + 1e-3 * sum(self.tokens[tensor.name])
        return False

    def measure(self, deviations: dict[str, Deviation]) -> None:
        """Experts are noisier than the rest, and can be most of a model's tensors."""
        self.experts_median = _median(d for name, d in deviations.items() if EXPERT.match(name))
        self.median = _median(d for name, d in deviations.items() if not EXPERT.match(name))

    @property
    def is_suspicious(self) -> bool:
        is_high = self.median.distance > SUSPICIOUS_MEDIANS[self.precision]
        return self.is_first and is_high and not self.rerouted_share

    def is_wrong(self, name: str, found: Deviation) -> bool:
        if self.is_exact:
            return found.distance > FP32_TOLERANCES[not self.is_first]
        if abs(found.scale - 1) > self.allowed_scale_error(name, found):
            return True
        allowed = 3 * max(LEAST_SCALE_ERRORS[self.precision], self._from_rerouting(name))
        if self.is_first and self.median.distance > ALL_WRONG:
            return found.distance > max(allowed, ALL_WRONG)
        return found.distance > max(allowed, OUTLIER_OVER_MEDIAN * self._usual(name).distance)

    def hides(self, name: str, found: Deviation) -> bool:
        return not self.is_exact and self.allowed_scale_error(name, found) > BLIND_ABOVE

    def allowed_scale_error(self, name: str, found: Deviation) -> float:
        own_scatter = found.scatter / max(found.scale, 1)
        scatter = max(own_scatter, self._usual(name).scatter, self._from_rerouting(name) / 2)
        allowed = max(LEAST_SCALE_ERRORS[self.precision], SCALE_OVER_SCATTER * scatter)
        # The margin doubles after the first step, since the two runs' weights then differ too.
        # It also doubles if most gradients scatter widely. A few tokens can then carry most of
        # a gradient, and their rounding changes its scale.
        is_calm = self.is_first and self.median.scatter <= SUSPICIOUS_MEDIANS[self.precision]
        return allowed if is_calm else 2 * allowed

    def _usual(self, name: str) -> Deviation:
        return max(self.median, self.experts_median) if EXPERT.match(name) else self.median

    def _from_rerouting(self, name: str) -> float:
        """If k of the n tokens behind a gradient change, it moves by about the root of k / n."""
        expert = EXPERT.match(name)
        tokens = self.tokens.get(f"{expert[1]}.router.weight", []) if expert else []
        if not expert or int(expert[2]) >= len(tokens):
            return math.sqrt(self.rerouted_share)
        own_tokens = tokens[int(expert[2])]
        if own_tokens < FEWEST_TOKENS:
            return math.inf
        moved = self.rerouted[f"{expert[1]}.router.weight"] / len(tokens)
        return math.sqrt(max(max(moved, 1) / own_tokens, self.rerouted_share))


def _median(deviations: Iterable[Deviation]) -> Deviation:
    columns: Sequence[Sequence[float]] = list(zip(*deviations))
    return Deviation(*map(statistics.median, columns)) if columns else Deviation(0, 1, 0)
