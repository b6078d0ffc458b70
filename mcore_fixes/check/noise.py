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

from .assembling import Step
from .one_run import EXPERT
from .vectors import Deviation

FP32_TOLERANCES = (1e-3, 1e-2)  # at the first step, and later, when the weights have parted
# The least error of scale that counts, by the coarser precision of the two runs.
LEAST_SCALE_ERRORS = {"fp32": 0.05, "tf32": 0.05, "fp16": 0.1, "bf16": 0.1, "fp8": 0.15}
SCALE_OVER_SCATTER = 1.5
OUTLIER_OVER_MEDIAN = 6
ALL_WRONG = 0.5  # a median distance that rounding does not reach at the first step
BLIND_ABOVE = 0.25  # where even this error of scale would pass, the tensor counts as not checked


class Noise:
    """Of one step of two runs."""

    def __init__(self, step: Step, reference: Step, earlier: Noise | None) -> None:
        precisions = step.header.precision, reference.header.precision
        self.precision = max(precisions, key=list(LEAST_SCALE_ERRORS).index)
        self.is_first = earlier is None
        self.routing = reference.routing
        # Moves in and out of an expert cancel like a random walk, so we square the net changes.
        self.rerouted = {
            name: math.dist(counts, reference.routing[name]) ** 2
            for name, counts in step.routing.items()
            if len(counts) == len(reference.routing.get(name, ()))
        }
        was_exact = earlier is None or earlier.is_exact
        self.is_exact: bool = self.precision == "fp32" and was_exact and not self._may_reroute(step)
        self.median = Deviation(0, 1, 0)

    def _may_reroute(self, step: Step) -> bool:
        """In fp32 rounding reroutes a rare token. More than that is a difference in itself."""
        if step.header.settings.get("num_experts") and not self.rerouted:
            return True  # the routing was not seen
        for tensor in reversed(step.tensors):
            if self.rerouted.get(tensor.name):
                return self.rerouted[tensor.name] <= 8 + 1e-3 * sum(self.routing[tensor.name])
        return False

    def measure(self, deviations: Iterable[Deviation]) -> None:
        columns: Sequence[Sequence[float]] = list(zip(*deviations))
        if columns:
            self.median = Deviation(*map(statistics.median, columns))

    def is_wrong(self, name: str, found: Deviation) -> bool:
        if self.is_exact:
            return found.distance > FP32_TOLERANCES[not self.is_first]
        if abs(found.scale - 1) > self.allowed_scale_error(name, found):
            return True
        allowed = max(3 * LEAST_SCALE_ERRORS[self.precision], 3 * self._from_rerouting(name))
        if self.is_first and self.median.distance > ALL_WRONG:
            return found.distance > max(allowed, ALL_WRONG)
        return found.distance > max(allowed, OUTLIER_OVER_MEDIAN * self.median.distance)

    def hides(self, name: str, found: Deviation) -> bool:
        return not self.is_exact and self.allowed_scale_error(name, found) > BLIND_ABOVE

    def allowed_scale_error(self, name: str, found: Deviation) -> float:
        own_scatter = found.scatter / max(found.scale, 1)
        scatter = max(own_scatter, self.median.scatter, self._from_rerouting(name) / 2)
        return max(LEAST_SCALE_ERRORS[self.precision], SCALE_OVER_SCATTER * scatter)

    def _from_rerouting(self, name: str) -> float:
        """If k of the n tokens behind a gradient change, it moves by about the root of k / n."""
        tokens = max((sum(self.routing[router]) for router in self.rerouted), default=0)
        moved = sum(self.rerouted.values())
        expert = EXPERT.match(name)
        router = f"{expert[1]}.router.weight" if expert else ""
        if expert and router in self.rerouted and int(expert[2]) < len(self.routing[router]):
            own_tokens = self.routing[router][int(expert[2])]
            moved_here = self.rerouted[router] / len(self.routing[router])
            return math.sqrt(max(moved_here / max(own_tokens, 1), moved / max(tokens, 1)))
        return math.sqrt(moved / max(tokens, 1))
