"""Judging one run by the Hugging Face model that it came from. This part needs torch.

`sample` reads what the run kept, `original` runs one part of the other model on it, `measuring`
takes the errors, and `rules` judges them.
"""

from __future__ import annotations

from pathlib import Path

from .. import causes, reading
from ..reading import Progress
from ..result import CannotJudge, NotChecked, Result
from ..runs import Run
from . import limits, measuring, rules, sample
from .original import Original


def compare(
    folder: Path, name: str, trust_remote_code: bool, result: Result, progress: Progress
) -> None:
    (model, number), *others = samples = sample.find(folder)
    run = Run(folder, model, reading.find_steps(folder).get(model, {}), progress)
    if number not in run.paths:
        raise CannotJudge(
            f"{folder} has activations of step {number}, but not that step's records."
        )
    step = run.assemble(number)
    kept = sample.Sample(samples[model, number], step.header.attempt)
    limits.require_repeatable(kept.about, step.header)
    original = Original(name, trust_remote_code, step.header.precision)
    limits.require_same_shape(kept, original)

    measured = measuring.measure(kept, original, progress)
    verdict = rules.judge(measured, kept, step)
    result.blocks, result.sensitivity = verdict.blocks, verdict.sensitivity
    result.not_checked += [NotChecked(model, *each) for each in measured.left_out]
    result.not_checked += [NotChecked(model, *each) for each in limits.list_gaps(kept, original)]
    for other_model, other_number in others:
        reason = f"The activations of its step {other_number} were not compared."
        result.add(NotChecked(other_model, None, reason))
    result.remarks.append(
        f"{name} was compared on {int(kept.counts.sum())} tokens of step {number}, in "
        f"sequences of up to {kept.longest}."
    )
    limits.require_same_weights(verdict.findings, measured, kept.about, number)
    causes.name_fixes(verdict.findings, [causes.find_context(step)], causes.IN_A_LAYER)
    result.findings += verdict.findings
    result.cannot_judge += verdict.cannot_judge
