"""Judging the records of one run, or of two. Only `hf` needs torch.

Data goes one way: `reading`, `assembling`, `measuring`, and then the checks of `one_run` and
`departures`. One step of each run is in memory at a time.
"""

from __future__ import annotations

from pathlib import Path

from . import causes, one_run, reading
from .one_run import MissingGradients
from .reading import Progress
from .reference import Reference
from .result import NOT_FINITE, CannotJudge, NotChecked, Result
from .runs import Run

__all__ = ["Result", "judge", "judge_against_hf"]


def judge(
    folder: Path, against: Path | None = None, progress: Progress = lambda text: None
) -> Result:
    result = Result()
    try:
        models = reading.find_steps(folder)
        references = reading.find_steps(against) if against else {}
        for model, paths in models.items():
            reference = None
            if against and model in references:
                reference = Run(against, model, references[model], progress)
            elif against:
                result.cannot_judge.append(f"{against} has no record of model {model}.")
            run = Run(folder, model, paths, progress)
            _judge_model(run, Reference(reference, result) if reference else None, result)
            for each in filter(None, (run, reference)):
                result.remarks += each.describe(names_model=len(models) > 1)
        for model in sorted(references.keys() - models.keys()):
            result.add(NotChecked(model, None, f"Only the reference has model {model}."))
    except CannotJudge as reason:
        result.cannot_judge.append(str(reason))
    result.not_checked = list(dict.fromkeys(result.not_checked))
    return result


def judge_against_hf(
    folder: Path, name: str, trust_remote_code: bool = False, progress: Progress = lambda text: None
) -> Result:
    """What one run shows, and how its layers compare with those of a Hugging Face model."""
    result = judge(folder, progress=progress)
    if result.cannot_judge or any(each.kind == NOT_FINITE for each in result.findings):
        return result
    try:
        from . import hf
    except ImportError as error:
        reason = f"--against-hf needs `pip install 'mcore-fixes[hf]'` ({error})."
        result.cannot_judge.append(reason)
        return result
    try:
        hf.compare(folder, name, trust_remote_code, result, progress)
    except CannotJudge as reason:
        result.cannot_judge.append(str(reason))
    return result


def _judge_model(run: Run, reference: Reference | None, result: Result) -> None:
    found_before = len(result.findings)
    missing: dict[str, MissingGradients] = {}  # by the attempt
    contexts: list[causes.Context] = []
    for step in run.read_all():
        contexts = [causes.find_context(step)]
        if not_finite := one_run.find_not_finite(step):
            result.findings += not_finite
            missing.pop(step.header.attempt, None)
            break  # all that follows is NaN too
        for each in (outcome for check in one_run.CHECKS for outcome in check(step)):
            result.add(each)
        missing.setdefault(step.header.attempt, MissingGradients(step)).add(step)
        if reference:
            reference.compare(step, run)
        del step  # before the next is read
    for each in (outcome for attempt in missing.values() for outcome in attempt.finish()):
        result.add(each)
    if reference:
        reference.finish(run)
    own = sorted(result.findings[found_before:], key=lambda finding: finding.step)
    result.findings[found_before:] = own
    causes.name_fixes(own, contexts + (reference.contexts if reference else []))
