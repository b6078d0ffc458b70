"""A likely cause, from which gradients are wrong and by what factor."""

from __future__ import annotations

import math
import statistics
from typing import Callable, Sequence

from ..record.files import GRADIENT
from . import names
from .assembling import AssembledStep, Whole
from .result import Finding

MOST = 0.6  # of a kind of tensor have to be wrong; noise can hide the others
FEWEST = 2


def name_cause(findings: Sequence[Finding], step: AssembledStep, tensors: Sequence[Whole]) -> None:
    """The findings are of one step, and the tensors are those whose gradients were judged."""
    wrong = [each for each in findings if each.quantity == GRADIENT and each.tensor]
    found = {each.tensor for each in wrong}

    def are_just(is_one: Callable[[Whole], object]) -> bool:
        kind = {tensor.name for tensor in tensors if is_one(tensor)}
        return found <= kind and len(found) >= max(MOST * len(kind), FEWEST)

    layout, factor = step.header.layout, _describe_factor(wrong, step)
    stages = [n for n in range(layout.get("PP", 1)) if are_just(lambda t, n=n: t.stage == n)]  # type: ignore[misc]
    cause = ""
    if step.header.settings.get("sequence_parallel") and are_just(_is_replicated_vector):
        cause = (
            "Only norms and biases are off, under sequence parallelism. Their gradients need an "
            "all-reduce over TP, which finalize_model_grads gives those marked sequence_parallel."
        )
    elif are_just(lambda tensor: ".router." in tensor.name):
        cause = f"Only the routers are off{factor}. Look at the scale of their auxiliary losses."
    elif are_just(lambda tensor: names.EXPERT.match(tensor.name)):
        cause = f"Only the experts are off{factor}. Look at the group that reduces their gradients."
    elif layout.get("PP", 1) > 1 and stages:
        cause = (
            f"Only pipeline stage {stages[0]} is off{factor}. Look at what it receives, and at how "
            "it reduces its gradients."
        )
    elif factor and are_just(lambda tensor: True):
        cause = f"All gradients are off{factor}. Look at how the loss or the reduction is averaged."
    for each in wrong:
        each.cause = cause


def _is_replicated_vector(tensor: Whole) -> bool:
    return len(tensor.shape) == 1 and len(tensor.shards) == 1


def _describe_factor(findings: Sequence[Finding], step: AssembledStep) -> str:
    """Empty unless they share one."""
    scales = [each.scale for each in findings if each.scale is not None]
    median = statistics.median(scales or [0])
    if median <= 0 or sum(abs(s / median - 1) < 0.1 for s in scales) < MOST * len(scales):
        return ""
    sizes = [
        name if median > 1 else f"1/{name}"
        for name, size in step.header.layout.items()
        if size > 1 and math.isclose(max(median, 1 / median), size, rel_tol=0.05)
    ]
    return f" by a factor of {median:.3g}" + (f", which is {' or '.join(sizes)}" if sizes else "")
