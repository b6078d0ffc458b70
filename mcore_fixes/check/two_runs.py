"""Comparing a run with a reference, step by step, up to the first step that departs."""

from __future__ import annotations

import statistics
from typing import Iterable, Iterator

from ..record.files import BACKWARD, BUFFER, FORWARD, GRADIENT, ROUTING, TRAINABLE, UPDATE
from . import comparable, departures, names, patterns
from .assembling import AssembledStep
from .departures import BLIND_ABOVE, History, find_allowed
from .measuring import pair_tensors
from .pairs import Pair
from .result import CannotJudge, Finding, NotChecked, Result

# In the order of causes. What the checks of one line find explains what those below would find.
CHECKS = (
    (departures.weights_follow_updates, departures.weights_move),
    (departures.blocks_agree, departures.losses_agree, departures.gradients_agree),
    (departures.updates_agree, departures.buffers_agree),
)
USELESS_ABOVE = 0.5  # a comparison in which most errors of this size would pass
IN_FP32 = (
    "Compare a few steps in fp32: without --bf16, and on a GPU with NVIDIA_TF32_OVERRIDE=0. "
    "Transformer Engine's CP takes only 16 bits, so there use more tokens and fewer layers instead."
)


class Comparison:
    """Of one model. It is over once a step departs, since later ones would only follow from it."""

    def __init__(self, result: Result) -> None:
        self.result, self.history = result, History()
        self.is_over = False
        self.compared = 0
        self._allowed_scales: dict[str, float] = {}  # the least of any step, by the tensor

    def add(self, step: AssembledStep, reference: AssembledStep) -> None:
        pair = Pair(step, reference)
        if not self.compared:
            comparable.require_same_start(pair)
        comparable.require_same_inputs(pair)
        findings = self._run_checks(pair)
        if findings or not self.compared:
            self.result.blocks = pair.blocks
            self.result.distances = {g.tensor.name: g.found.distance for g in pair.gradients}
        if findings:
            self.is_over = True
            comparable.require_same_design(pair, findings[0])
            patterns.name_cause(findings, step, [each.tensor for each in pair.gradients])
            self.result.findings += findings
        elif why := _explain_uselessness(pair):
            if not self.compared:
                raise CannotJudge(f"{why} {IN_FP32}")
            self.result.add(pair.not_checked(None, why))
        elif not self.compared:
            self.result.sensitivity += _describe_sensitivity(pair, self.history)
        self.result.not_checked += _list_unpaired(pair)
        for each in pair.gradients:
            name, allowed = each.tensor.name, find_allowed(each).scale
            self._allowed_scales[name] = min(allowed, self._allowed_scales.get(name, allowed))
        self.compared += 1

    def _run_checks(self, pair: Pair) -> list[Finding]:
        findings: list[Finding] = []
        self.history.begin(pair)
        for line in CHECKS:
            for each in (outcome for check in line for outcome in check(pair, self.history)):
                if isinstance(each, NotChecked):
                    self.result.add(each)
                else:
                    findings.append(each)
            if findings:
                return _drop_consequences(pair, findings)
        self.history.end(pair)
        return []

    def finish(self, model: int) -> None:
        reason = f"The noise in their gradients would hide an error of {BLIND_ABOVE:.0%}."
        if not self.is_over:
            hidden = (name for name, each in self._allowed_scales.items() if each > BLIND_ABOVE)
            self.result.not_checked += [NotChecked(model, name, reason) for name in hidden]


def _drop_consequences(pair: Pair, findings: list[Finding]) -> list[Finding]:
    """A block's backward pass spoils the gradients from there on. Its forward pass spoils all."""
    first = findings[0]
    if first.quantity in (FORWARD, ROUTING):
        return [first]
    if first.quantity != BACKWARD:
        return findings
    backward = [each.name for each in pair.distances if each.which_pass == BACKWARD]
    reached = backward[: backward.index(first.tensor) + 1] if first.tensor in backward else []
    return [
        first,
        *(f for f in findings[1:] if not f.tensor or names.find_block(f.tensor) in reached),
    ]


def _list_dense_limits(pair: Pair) -> list[float]:
    """Experts with few tokens are listed as not checked, and spoil nothing else."""
    matrices = [each for each in pair.gradients if len(each.tensor.shape) > 1] or pair.gradients
    dense = [each for each in matrices if not names.EXPERT.match(each.tensor.name)] or matrices
    return [find_allowed(each).scale for each in dense]


def _explain_uselessness(pair: Pair) -> str:
    number, limits = pair.step.id.number, _list_dense_limits(pair)
    if not limits:
        return f"The runs have no gradient in common at step {number}."
    got = statistics.median(each.found.distance for each in pair.gradients)
    allowed = statistics.median(limits)
    if allowed > (USELESS_ABOVE if pair.has_blocks else BLIND_ABOVE):
        return (
            f"At step {number} the median gradient is {got:.1%} off, and the noise would hide an "
            f"error of {allowed:.0%} in its scale."
        )
    return ""


def _describe_sensitivity(pair: Pair, history: History) -> Iterator[str]:
    for which_pass in (FORWARD, BACKWARD):
        blocks = [each for each in pair.blocks if each.quantity == which_pass]
        if pair.has_blocks and blocks:
            direction = _span(each.allowed for each in blocks)
            size = _span(each.allowed_scale for each in blocks)
            yield f"in a block's {which_pass} pass, {direction} in direction or {size} in size"
    if shares := [each.allowed for each in pair.blocks if each.quantity == ROUTING]:
        yield f"in a router, {_span(shares)} of the tokens sent elsewhere"
    median = statistics.median(_list_dense_limits(pair))
    yield f"in the scale of the median matrix's gradient, {_span([median])}"
    if history.allowed_updates and pair.step.lr:
        median = statistics.median(history.allowed_updates)
        yield f"in the length of the median update, {_span([median])}"


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{100 * ordered[i]:.3g}%" for i in (0, -1)))


def _list_unpaired(pair: Pair) -> Iterator[NotChecked]:
    step, reference = pair.step, pair.reference
    if not step.batch.keys() & reference.batch.keys():
        yield pair.not_checked(None, "The batches were not seen, so they are taken to be alike.")
    if not (step.lr or reference.lr):
        reason = f"No update was compared at step {step.id.number}, since the learning rate is 0."
        yield pair.not_checked(None, reason)
    yield from _list_unseen_blocks(pair)
    for other, partner in pair_tensors(reference, step):
        if other.role == TRAINABLE and not partner:
            yield pair.not_checked(other.name, "Only the reference has them.")
    for tensor, partner in pair_tensors(step, reference):
        both = tensor.sketches.keys() & (partner.sketches if partner else {})
        if GRADIENT not in both and (
            GRADIENT in tensor.sketches or (partner and GRADIENT in partner.sketches)
        ):
            yield pair.not_checked(tensor.name, "Only one of the runs has their gradients.")
        elif UPDATE not in both and (GRADIENT in both or tensor.role == BUFFER):
            yield pair.not_checked(tensor.name, "Their updates were not recorded.")


def _list_unseen_blocks(pair: Pair) -> Iterator[NotChecked]:
    step, reference = pair.step, pair.reference
    if not pair.has_blocks:
        why = step.why_no_blocks or reference.why_no_blocks or "no gradient went through them"
        yield pair.not_checked(None, f"The blocks' activations were not compared, because {why}.")
        return
    in_a_layer = (each.name for each in step.tensors if "decoder.layers." in each.name)
    blocks = {match[1] for match in map(names.IN_A_BLOCK.match, in_a_layer) if match}
    blocks.update(name for name, _ in (*step.blocks, *reference.blocks))
    for name in sorted(blocks - {each.name for each in pair.distances}):
        yield pair.not_checked(
            name, "Their activations were not seen with a gradient in both runs."
        )
