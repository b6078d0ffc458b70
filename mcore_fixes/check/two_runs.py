"""Where a run's gradients and updates depart from a reference's."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

from ..record.files import TRAINABLE, name_in_any_spec
from . import comparable, vectors
from .assembling import AssembledStep, Whole
from .noise import FP32_TOLERANCES, LEAST_SCALE_ERRORS, SCALE_OVER_SCATTER, Noise
from .one_run import EXPERT, SMALLEST_SHARE, find_median_norm
from .result import DIFFERS, GRADIENT, UPDATE, CannotJudge, Finding, NotChecked, Result
from .vectors import Deviation

SMALLEST_SHARE_IN_NOISE = 0.1  # as SMALLEST_SHARE, where rounding is coarse
FEWEST_VALUES = 32  # of an update that is judged by its scale


class Compared(NamedTuple):
    """One step's gradients."""

    step: AssembledStep
    reference: AssembledStep
    noise: Noise
    deviations: dict[str, Deviation]  # by name, in backward order
    hidden: set[str]  # in which noise would hide a bug

    def wrong(self) -> list[str]:
        return [name for name, each in self.deviations.items() if self.noise.is_wrong(name, each)]

    def is_mostly_hidden(self) -> bool:
        """Experts with few tokens are listed as not checked, and spoil nothing else."""
        names = [name for name in self.deviations if not EXPERT.match(name)] or self.deviations
        return 2 * len(self.hidden.intersection(names)) >= len(names)


def check(steps: list[AssembledStep], references: list[AssembledStep], result: Result) -> None:
    """Adds to `result` up to the first step that differs. Later ones would only follow from it."""
    pairs = comparable.pair_steps(steps, references)
    comparable.require_same_start(*pairs[0])
    compared: list[Compared] = []
    for step, reference in pairs:
        comparable.require_same_inputs(step, reference)
        if all(vectors.is_finite(t.gradient or []) for t in (*step.tensors, *reference.tensors)):
            earlier = compared[-1].noise if compared else None
            compared.append(_compare_gradients(step, reference, earlier))
    if not compared:
        raise CannotJudge("One of the runs has no finite gradients. Check each by itself.")

    result.not_checked += _list_unchecked(compared)
    for index, this in enumerate(compared):
        findings = list(_judge_gradients(this, compared, result))
        findings = findings or list(_judge_updates(this, compared[: index + 1]))
        if findings or index == 0:
            result.distances = {name: each.distance for name, each in this.deviations.items()}
        if findings:
            by_design = comparable.find_differences_by_design(this.step, this.reference)
            if by_design:
                raise CannotJudge(f"The runs differ, but they may by design. {by_design[0]}")
            result.findings += findings
            return
    _require_little_noise(compared)
    result.remarks.append(_describe_margin(compared[0]))


def _describe_margin(first: Compared) -> str:
    noise = first.noise
    found = f"At step {first.step.id.number} the median gradient lies {noise.median.distance:.2g}"
    if noise.is_exact:
        return f"{found} of its norm from the reference's, and {FP32_TOLERANCES[0]} would count."
    return (
        f"{found} of its norm from the reference's. In {noise.precision} a bug can hide that "
        f"scales no gradient by {LEAST_SCALE_ERRORS[noise.precision]:.0%}, and moves most by less "
        "than that median. fp32 shows far smaller ones."
    )


def _require_little_noise(compared: list[Compared]) -> None:
    first = compared[0]
    if all(each.is_mostly_hidden() for each in compared):
        raise CannotJudge(
            "Rounding moves most gradients so far that it would hide a bug. Compare the runs in "
            "fp32, or with a larger global batch."
        )
    if first.noise.is_suspicious:
        raise CannotJudge(
            f"Most gradients lie {first.noise.median.distance:.0%} from the reference's. That is "
            f"more than {first.noise.precision} usually explains, and too little to be sure of a "
            "bug. Compare the runs in fp32."
        )


def _pair_trainable(step: AssembledStep, reference: AssembledStep) -> Iterator[tuple[Whole, Whole]]:
    for tensor, other in comparable.pair_tensors(step, reference):
        if other and tensor.gradient and other.gradient:
            yield tensor, other


def _compare_gradients(
    step: AssembledStep, reference: AssembledStep, earlier: Noise | None
) -> Compared:
    noise = Noise(step, reference, earlier)
    share = SMALLEST_SHARE if noise.is_exact else SMALLEST_SHARE_IN_NOISE
    floor = share * find_median_norm(reference)
    deviations, small = {}, set()
    for tensor, other in _pair_trainable(step, reference):
        if tensor.gradient_squares or other.gradient_squares:
            deviations[tensor.name] = vectors.compare(
                tensor.gradient or [], other.gradient or [], floor
            )
            is_small = other.gradient_squares < floor**2
            if not noise.is_exact and is_small and deviations[tensor.name].distance:
                small.add(tensor.name)
    noise.measure(deviations)
    hidden = {name for name, each in deviations.items() if noise.hides(name, each)}
    return Compared(step, reference, noise, deviations, hidden | small)


def _judge_gradients(
    this: Compared, all_steps: list[Compared], result: Result
) -> Iterator[Finding]:
    """In noise, one odd batch proves nothing: no other step may have found the tensor right."""
    for name in this.wrong():
        found = this.deviations[name]
        if this.noise.is_exact or not any(_clears(other, name, found) for other in all_steps):
            yield _finding(this, name, GRADIENT, found)
        else:
            reason = "Their gradients are far off at one step only, which rounding can explain."
            result.not_checked.append(NotChecked(this.step.id.model, name, reason))


def _clears(other: Compared, name: str, suspect: Deviation) -> bool:
    found = other.deviations.get(name)
    if found is None:
        return False
    is_wrong = other.noise.is_wrong(name, found)
    if abs(suspect.scale - 1) > suspect.scatter:  # it stood out by its scale
        return (found.scale - 1) / (suspect.scale - 1) < 1 / 3 and not is_wrong
    return found.distance < suspect.distance / 3


def _judge_updates(this: Compared, so_far: list[Compared]) -> Iterator[Finding]:
    """Adam steps by about a gradient's sign, so it magnifies the rounding of values near zero."""
    tolerance = FP32_TOLERANCES[not this.noise.is_first]
    agree_closely = all(d.distance <= tolerance for c in so_far for d in c.deviations.values())
    least_scale_error = 0.02 if agree_closely else LEAST_SCALE_ERRORS[this.noise.precision]
    if not this.noise.is_exact:
        # A few noisy gradients can dominate the norm, and clipping then rescales every update.
        least_scale_error += max(map(_compare_norms, so_far))
    for tensor, other in _pair_trainable(this.step, this.reference):
        if tensor.update is None or other.update is None:
            continue
        found, size = vectors.compare(tensor.update, other.update), math.prod(tensor.shape)
        of_gradient = max(
            c.deviations.get(tensor.name, Deviation(0, 1, 0)).distance for c in so_far
        )
        if agree_closely and of_gradient == 0:
            is_wrong = found.distance > tolerance
        else:
            scatter = max(found.scatter / max(found.scale, 1), of_gradient)
            allowed = max(least_scale_error, SCALE_OVER_SCATTER * scatter)
            with_gradient = _select_with_gradient(tensor.name, so_far)
            if with_gradient and tensor.name in with_gradient[0].hidden:
                continue
            is_wrong = size >= FEWEST_VALUES and abs(found.scale - 1) > allowed
            # A third of a QKV bias has a gradient that is all rounding, so we leave vectors out.
            if agree_closely and len(tensor.shape) > 1:
                from_flipped_signs = 3 * math.sqrt(of_gradient) + 4 / math.sqrt(size)
                is_wrong |= found.distance > tolerance + from_flipped_signs
        if is_wrong:
            yield _finding(this, tensor.name, UPDATE, found)


def _select_with_gradient(name: str, steps: list[Compared]) -> list[Compared]:
    """An expert may get its first token at a later step, and then in one of the runs only."""
    return [each for each in steps if name in each.deviations]


def _compare_norms(this: Compared) -> float:
    """Whether each run's norm is that of its gradients is checked without a reference."""
    norm, other = this.step.header.norm, this.reference.header.norm
    if not (norm and other and math.isfinite(norm) and math.isfinite(other)):
        return 0.0
    return max(norm / other, other / norm) - 1


def _finding(this: Compared, name: str, quantity: str, found: Deviation) -> Finding:
    step, reference = this.step, this.reference
    finding = Finding(DIFFERS, name, step.id.number, step.id.model, quantity)
    finding.distance, finding.scale = found.distance, found.scale
    if quantity == UPDATE and step.lr != reference.lr:
        finding.detail = f"The learning rate is {step.lr}, and {reference.lr} in the reference."
    elif quantity == GRADIENT and step.micro_batch_size != reference.micro_batch_size:
        finding.detail = (
            "The runs have different microbatch sizes, which weight tokens differently under an "
            "uneven loss mask, unless the loss is per token."
        )
    return finding


def _list_unchecked(compared: list[Compared]) -> Iterator[NotChecked]:
    step, reference = compared[0].step, compared[0].reference
    model = step.id.model
    if not step.batch.keys() & reference.batch.keys():
        yield NotChecked(model, None, "The batches were not seen, so they are taken to be alike.")
    if not any(each.step.lr for each in compared):
        yield NotChecked(model, None, "No update was compared, since the learning rate is 0.")
    own_names = {name_in_any_spec(tensor.name) for tensor in step.tensors}
    for other in reference.tensors:
        if other.role == TRAINABLE and name_in_any_spec(other.name) not in own_names:
            yield NotChecked(model, other.name, "Only the reference has them.")
    for tensor, partner in comparable.pair_tensors(step, reference):
        has_gradients = bool(tensor.gradient), bool(partner and partner.gradient)
        if has_gradients[0] != has_gradients[1]:
            yield NotChecked(model, tensor.name, "Only one of the runs has their gradients.")
        elif tensor.gradient and not (tensor.update and partner and partner.update):
            reason = "Their updates were not recorded: the optimizer keeps their main weights."
            yield NotChecked(model, tensor.name, reason)
        with_gradient = _select_with_gradient(tensor.name, compared)
        if with_gradient and all(tensor.name in each.hidden for each in with_gradient):
            reason = "Rounding moves their gradients so far that it would hide an error of 25%."
            yield NotChecked(model, tensor.name, reason)
