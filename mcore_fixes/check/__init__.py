"""Judging the records of one run, or of two. This needs no torch."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from .. import projects
from ..engine import settings
from . import assembling, causes, one_run, reading, two_runs
from .assembling import AssembledStep
from .reading import Progress
from .result import CannotJudge, Finding, NotChecked, Result


def judge(
    folder: Path, against: Path | None = None, progress: Progress = lambda text: None
) -> Result:
    result = Result()
    try:
        run = _read_models(folder, progress, result)
        reference = _read_models(against, progress, result) if against else {}
    except CannotJudge as reason:
        result.cannot_judge.append(str(reason))
        return result
    for model, steps in run.items():
        references = reference.get(model)
        found_before = len(result.findings)
        for each in one_run.check(steps):
            if isinstance(each, Finding):
                result.findings.append(each)
            else:
                result.not_checked.append(each)
        if references:
            _compare(steps, references, result)
        elif against:
            result.cannot_judge.append(f"{against} has no record of model {model}.")
        own = sorted(result.findings[found_before:], key=lambda finding: finding.step)
        result.findings[found_before:] = own
        causes.name_fixes(own, steps[-1], references[-1] if references else None)
    for model in sorted(reference.keys() - run.keys()):
        result.not_checked.append(NotChecked(model, None, f"Only the reference has model {model}."))
    result.not_checked = list(dict.fromkeys(result.not_checked))
    return result


def _compare(steps: list[AssembledStep], references: list[AssembledStep], result: Result) -> None:
    kinds = {each.kind for each in one_run.check(references) if isinstance(each, Finding)}
    if kinds:
        result.remarks.append(
            f"The reference has findings of its own ({', '.join(sorted(kinds))}). Check it alone."
        )
    try:
        two_runs.check(steps, references, result)
    except CannotJudge as reason:
        result.cannot_judge.append(str(reason))


def _read_models(
    folder: Path, progress: Progress, result: Result
) -> dict[int, list[AssembledStep]]:
    """By model, the steps that can be judged."""
    by_model: dict[int, list[AssembledStep]] = defaultdict(list)
    for step_id, paths in reading.find_steps(folder).items():
        step = assembling.assemble(step_id, reading.read_ranks(paths, progress))
        by_model[step_id.model].append(step)
    for model, recorded in by_model.items():
        steps = [s for s in recorded if not (s.header.was_skipped and s.header.has_loss_scale)]
        if not steps:
            raise CannotJudge(
                f"The loss scaler skipped every step in {folder}. Record later ones with "
                f"{settings.RECORD_STEPS}, or lower --initial-loss-scale."
            )
        if not steps[0].tensors:
            why = next(iter(steps[0].unplaced.values()), "the model has no parameters")
            raise CannotJudge(f"No tensor was recorded in {folder}, because {why}.")
        result.remarks.append(_describe(folder, steps, len(recorded), len(by_model) > 1))
        by_model[model] = steps
    return dict(by_model)


def _describe(
    folder: Path, steps: list[AssembledStep], recorded: int, has_other_models: bool
) -> str:
    header = steps[0].header
    layout = ", ".join(f"{name}={size}" for name, size in header.layout.items() if size > 1)
    versions = {name: each for name, each in header.versions.items() if name != "mcore-fixes"}
    numbers = [
        f"{step.id.number}" if step.loss is None else f"{step.id.number} (loss {step.loss:.6g})"
        for step in steps
    ]
    name = f"{folder}, model {steps[0].id.model}" if has_other_models else folder
    skipped = f" The loss scaler skipped {recorded - len(steps)}." if recorded > len(steps) else ""
    return (
        f"{name}: {len(steps[0].tensors)} tensors at {layout or 'one rank'} in {header.precision}, "
        f"on {projects.describe_versions(versions)}. Steps: {', '.join(numbers)}.{skipped}"
    )
