"""The checks of two runs. Each looks at one step, and at what it kept of the step before."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Iterator, NamedTuple, Union

import numpy as np

from ..record import files
from ..record.files import BACKWARD, BUFFER, GRADIENT, LOSS, OUTPUT_LAYER, UPDATE, WEIGHT
from . import measuring, names
from .assembling import Whole
from .measuring import Deviation
from .noise import MARGIN
from .pairs import Gradient, Pair
from .result import Finding, NotChecked

if TYPE_CHECKING:
    from ..record.files import Array

Outcomes = Iterator[Union[Finding, NotChecked]]
# A weight's gradient is a sum in which much cancels, so it is noisier than its block.
SCALE_MARGIN, DISTANCE_MARGIN = 2, 8
FOR_VECTORS = 2  # times those, since a few channels of a few tokens can make up all of a norm's
BLIND_ABOVE = 0.25  # where even this error of scale would pass, the tensor counts as not checked
FEWEST_MOVED = 100  # values of a weight that chance cannot round up in one run alone
WEIGHT_ROUNDINGS = {True: 1e-6, False: 2**-7}  # by whether both runs keep them in fp32


@dataclass
class History:
    """What the steps that were compared before leave behind."""

    last_number: int | None = None
    has_gap: bool = False  # whether steps that were not recorded lie among them
    gradients: dict[str, Deviation] = field(default_factory=dict)  # the furthest, by name
    norm_error: float = 0  # the largest, by which clipping scales all gradients
    # By name: how the weights should differ between the runs after the last update.
    weight_gaps: dict[str, Array] = field(default_factory=dict)
    weights: dict[str, tuple[Array, Array]] = field(default_factory=dict)  # of both runs
    allowed_updates: list[float] = field(default_factory=list)  # errors of length, at this step

    def begin(self, pair: Pair) -> None:
        number = pair.step.id.number
        self.has_gap |= self.last_number not in (None, number - 1)
        self.last_number, self.allowed_updates = number, []
        for tensor, _, gradient, right in pair.list_sketches(GRADIENT):
            found = measuring.compare(gradient, right)
            self.gradients[tensor.name] = max(found, self.gradients.get(tensor.name, found))
        norm, other = (
            math.sqrt(sum(each.gradient_squares for each in step.tensors))
            for step in (pair.step, pair.reference)
        )
        if norm and other:
            self.norm_error = max(self.norm_error, max(norm / other, other / norm) - 1)

    def end(self, pair: Pair) -> None:
        self.weights = {t.name: (own, right) for t, _, own, right in pair.list_sketches(WEIGHT)}
        updates = {t.name: _fold(own - right) for t, _, own, right in pair.list_sketches(UPDATE)}
        self.weight_gaps = {
            tensor.name: own - right + updates[tensor.name]
            for tensor, _, own, right in pair.list_sketches(WEIGHT)
            if tensor.name in updates and tensor.role != BUFFER
        }


def _fold(update: Array) -> Array:
    folded: Array = update.reshape(-1, files.BUCKETS[WEIGHT]).sum(0)
    return folded


def weights_follow_updates(pair: Pair, history: History) -> Outcomes:
    """The model has to get what the optimizer computed in the step before."""
    for tensor, other, own, right in pair.list_sketches(WEIGHT):
        if tensor.name in history.weight_gaps and not history.has_gap:
            gap = history.weight_gaps[tensor.name]
            found = measuring.compare(own - gap, right, floor=float(np.linalg.norm(gap)))
            allowed = MARGIN * WEIGHT_ROUNDINGS[min(tensor.weight_bits, other.weight_bits) >= 32]
            if found.distance > allowed:
                detail = "The updates of the step before do not explain it."
                yield pair.finding(
                    tensor.name, WEIGHT, distance=found.distance, allowed=allowed, detail=detail
                )


def weights_move(pair: Pair, history: History) -> Outcomes:
    """A small update is less than 16 bits round away. It still moves some of a large tensor."""
    for tensor, _, own, right in pair.list_sketches(WEIGHT):
        if tensor.name in history.weight_gaps and not history.has_gap:
            pairs = zip((own, right), history.weights[tensor.name])
            still, moved = sorted(measuring.compare(*each).distance for each in pairs)
            allowed = WEIGHT_ROUNDINGS[False] * math.sqrt(FEWEST_MOVED / math.prod(tensor.shape))
            if still < 1e-9 and moved > allowed:
                detail = "The step before has moved them in only one of the runs."
                yield pair.finding(
                    tensor.name, WEIGHT, distance=moved, allowed=allowed, detail=detail
                )


def blocks_agree(pair: Pair, history: History) -> Outcomes:
    """Only the first that departs. All that follow it get its error."""
    judged = {(block.name, block.quantity): block for block in pair.blocks}
    culprit = LOSS
    for distance in pair.distances:
        block = judged.get((distance.name, distance.which_pass))
        if block and block.departs:
            allowed = block.allowed if block.distance > block.allowed else block.allowed_scale
            finding = pair.finding(block.name, block.quantity, distance=block.distance)
            finding.allowed, finding.scale = allowed, block.scale
            if (block.name, block.quantity) == (LOSS, BACKWARD):
                finding.detail = (
                    f"The tokens have other weights in the loss. {_of_microbatches(pair)}".strip()
                )
            yield finding
            return
        if block is None and pair.precision == "fp16":
            reason = "Other tokens get a gradient in them, which fp16's underflow can explain."
            yield pair.not_checked(distance.name, reason)
        elif block is None and distance.which_pass == BACKWARD and culprit in pair.step.routed:
            reason = "Other tokens get a gradient in them, which a balancing loss can explain."
            yield pair.not_checked(distance.name, reason)
        elif block is None and distance.which_pass == BACKWARD:
            # A block's tokens are those to which the block after it has passed a gradient.
            name = distance.name if distance.name.endswith(OUTPUT_LAYER) else culprit
            detail = "Other tokens get a gradient from it: {:.0f}, and {:.0f} in the reference."
            yield pair.finding(name, BACKWARD, detail=detail.format(*distance.tokens))
            return
        culprit = distance.name if distance.which_pass == BACKWARD else culprit


def _of_microbatches(pair: Pair) -> str:
    if pair.step.micro_batch_size == pair.reference.micro_batch_size:
        return ""
    return (
        "The runs have different microbatch sizes, which weight tokens differently under an "
        "uneven loss mask, unless the loss is per token."
    )


def losses_agree(pair: Pair, history: History) -> Outcomes:
    got, right = pair.step.loss, pair.reference.loss
    if got is None or right is None:
        yield pair.not_checked(None, "The mean loss was not compared, since it was not seen.")
        return
    # A loss below 1, as in RL, is a sum of terms that cancel, and has their rounding.
    distance, allowed = abs(got - right) / max(abs(right), 1), MARGIN * pair.noise.of_loss
    if distance > allowed:
        detail = (
            f"The loss is {got:.6g}, and {right:.6g} in the reference. {_of_microbatches(pair)}"
        )
        yield pair.finding(None, LOSS, distance=distance, allowed=allowed, detail=detail.strip())


class Allowed(NamedTuple):
    scale: float  # its distance from 1
    distance: float


def find_allowed(gradient: Gradient) -> Allowed:
    """Rounding points in a random direction, so it moves the scale no more than the rest."""
    tensor, _, found, noise = gradient
    factor = 1 if sum(size > 1 for size in tensor.shape) > 1 else FOR_VECTORS
    scatter = found.scatter / max(found.scale, 1)
    return Allowed(factor * SCALE_MARGIN * max(noise, scatter), factor * DISTANCE_MARGIN * noise)


def gradients_agree(pair: Pair, history: History) -> Outcomes:
    """A few may lie far out. Most of them may not."""
    ratios = [each.found.distance / each.noise for each in pair.gradients if each.noise < math.inf]
    are_most_off = pair.has_blocks and statistics.median(ratios or [0]) > MARGIN
    # In more noise than that, a right gradient can be several times off.
    for each in (gradient for gradient in pair.gradients if gradient.noise <= BLIND_ABOVE):
        found, allowed = each.found, find_allowed(each)
        limit = MARGIN * each.noise if are_most_off else allowed.distance
        is_scaled = abs(found.scale - 1) > allowed.scale
        if is_scaled or found.distance > limit:
            finding = pair.finding(each.tensor.name, GRADIENT, detail=_of_microbatches(pair))
            finding.distance, finding.scale = found.distance, found.scale
            finding.allowed = allowed.scale if is_scaled else limit
            yield finding


def updates_agree(pair: Pair, history: History) -> Outcomes:
    """Adam steps by about a gradient's sign. Rounding turns its update, but keeps its length."""
    if reason := _explain_other_updates(pair, history):
        yield pair.not_checked(None, reason)
        return
    hidden = {each.tensor.name for each in pair.gradients if each.noise == math.inf}
    for tensor, other, update, right in pair.list_sketches(UPDATE):
        if tensor.name not in history.gradients or tensor.name in hidden:
            continue
        # An update is the difference of two sketches of fp32 weights, whose last bits can differ.
        floor = 1e-5 * float(np.linalg.norm(other.sketches.get(WEIGHT, right)))
        found = measuring.compare(update, right, floor)
        length = math.hypot(found.scale, found.scatter)
        allowed = _allow_for_update(pair, history, tensor, found)
        history.allowed_updates.append(allowed.scale)
        if abs(length - 1) > allowed.scale or found.distance > allowed.distance:
            finding = pair.finding(tensor.name, UPDATE, distance=found.distance, scale=found.scale)
            finding.allowed = allowed.scale if abs(length - 1) > allowed.scale else allowed.distance
            if pair.step.lr != pair.reference.lr:
                rates = pair.step.lr, pair.reference.lr
                finding.detail = "The learning rate is {}, and {} in the reference.".format(*rates)
            yield finding


def _explain_other_updates(pair: Pair, history: History) -> str:
    settings, layouts = (
        pair.step.header.settings,
        (pair.step.header.layout, pair.reference.header.layout),
    )
    is_blockwise = (
        "muon" in str(settings.get("optimizer")) and settings.get("muon_tp_mode") == "blockwise"
    )
    if is_blockwise and any(layouts[0].get(n) != layouts[1].get(n) for n in ("TP", "ETP")):
        return "The updates were not compared, since Muon's blockwise mode depends on the TP size."
    if history.has_gap:
        return "Updates were not compared after steps that one of the runs did not record."
    return ""


def _allow_for_update(pair: Pair, history: History, tensor: Whole, found: Deviation) -> Allowed:
    gradient, size = history.gradients[tensor.name], math.prod(tensor.shape)
    from_gradient = abs(gradient.scale - 1) + gradient.scatter**2 + history.norm_error
    from_sketch = found.scatter / math.sqrt(min(size, files.BUCKETS[UPDATE]))
    scale = MARGIN * (max(pair.noise.rounding, 1e-3) + from_gradient + 2 * from_sketch)
    if len(tensor.shape) == 1 and gradient.distance:  # a third of a QKV bias's is all rounding
        return Allowed(scale, math.inf)
    from_flipped_signs = math.sqrt(gradient.distance) + bool(gradient.distance) * 2 / math.sqrt(
        size
    )
    return Allowed(scale, scale + MARGIN * from_flipped_signs)


def buffers_agree(pair: Pair, history: History) -> Outcomes:
    """An expert's bias moves by the sign of its load, which a rerouted token can flip."""
    for tensor, _, update, right in pair.list_sketches(UPDATE):
        if tensor.role != BUFFER:
            continue
        found, allowed = measuring.compare(update, right), MARGIN * pair.noise.direction
        if tensor.name.endswith("expert_bias") and found.distance:
            flipped = _find_flipped_share(pair, names.find_block(tensor.name))
            allowed = MARGIN * (pair.noise.rounding + 2 * math.sqrt(flipped))
        if allowed > 1:
            reason = "Their changes differ, which rerouted tokens can explain."
            yield pair.not_checked(tensor.name, reason)
        elif found.distance > allowed:
            finding = pair.finding(tensor.name, UPDATE, distance=found.distance, scale=found.scale)
            finding.allowed = allowed
            yield finding


def _find_flipped_share(pair: Pair, block: str) -> float:
    """Of the experts: those whose load is above the mean in one run and not in the other."""
    loads = [each.routed.get(block) for each in (pair.step, pair.reference)]
    if loads[0] is None or loads[1] is None:
        return 1
    first, second = (
        np.sign(np.round(n - n.mean(1, keepdims=True), 6)) for n in loads if n is not None
    )
    return float((first != second).any(0).mean())
