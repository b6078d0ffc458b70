"""The reference: which of its steps belongs to each of the run's, and which are left over."""

from __future__ import annotations

from ..engine import settings
from . import causes, comparable, one_run
from .assembling import AssembledStep
from .pairs import Pair
from .result import CannotJudge, Finding, NotChecked, Result
from .runs import Run
from .two_runs import Comparison


class Reference:
    def __init__(self, run: Run, result: Result) -> None:
        self.run, self.result, self.comparison = run, result, Comparison(result)
        self.offset: int | None = None  # of its steps' numbers from the run's
        self.met: set[int] = set()  # the numbers of its steps that the run has too
        self.lacking: list[int] = []  # those of the run's steps that it does not have
        self.kinds: set[str] = set()  # of its own findings
        self.contexts: list[causes.Context] = []

    def compare(self, step: AssembledStep, run: Run) -> None:
        if self.comparison.is_over:
            return
        try:
            other = self._find_partner(step)
            if other is None:
                self.lacking.append(step.id.number)
                return
            self.met.add(other.id.number)
            self.contexts = [causes.find_context(other)]
            self._require_two_jobs(step, other, run)
            if one_run.find_not_finite(other):
                raise CannotJudge("The reference has a NaN or an inf. Check it by itself.")
            outcomes = (each for check in one_run.CHECKS for each in check(other))
            self.kinds.update(each.kind for each in outcomes if isinstance(each, Finding))
            self.comparison.add(step, other)
        except CannotJudge as reason:
            self.result.cannot_judge.append(str(reason))
            self.comparison.is_over = True

    def _find_partner(self, step: AssembledStep) -> AssembledStep | None:
        """By number. A run that resumes without Adam's state may count anew, and goes by batch."""
        if self.offset is not None:
            return self.run.read(step.id.number + self.offset)
        other = self.run.read(step.id.number)
        # With the same weights at the same number, it is the data that has started anew.
        is_partner = other and (
            comparable.have_same_batch(step, other)
            or not comparable.list_other_weights(Pair(step, other))
        )
        if not is_partner:
            steps = filter(None, map(self.run.read, self.run.paths))
            other = next((each for each in steps if _could_follow(step, each)), other)
        self.offset = other.id.number - step.id.number if other else None
        return other

    def _require_two_jobs(self, step: AssembledStep, other: AssembledStep, run: Run) -> None:
        first, second = run.paths[step.id.number][0], self.run.paths[other.id.number][0]
        is_one_job = step.header.attempt and step.header.attempt == other.header.attempt
        if first.samefile(second) or (is_one_job and first.read_bytes() == second.read_bytes()):
            raise CannotJudge(
                f"{run.folder} and {self.run.folder} hold one and the same recording. Give "
                "--against the folder of another job."
            )

    def finish(self, run: Run) -> None:
        model, result = run.model, self.result
        self.comparison.finish(model)
        if self.kinds:
            kinds = ", ".join(sorted(self.kinds))
            result.remarks.append(
                f"The reference has findings of its own ({kinds}). Check it alone."
            )
        if self.comparison.is_over:
            return
        lacking = ",".join(map(str, self.lacking))
        if lacking and not self.met:
            result.cannot_judge.append(
                f"The reference has none of the run's steps ({lacking}). Record it with "
                f"{settings.RECORD_STEPS}={lacking}."
            )
            return
        for number in self.lacking:
            result.add(
                NotChecked(model, None, f"Step {number} was not compared: only the run has it.")
            )
        # Earlier ones are those from before the checkpoint of a resumed run.
        for number in self.run.paths:
            if self.met and number > min(self.met) and number not in self.met:
                reason = f"Step {number} was not compared: only the reference has it."
                result.add(NotChecked(model, None, reason))


def _could_follow(step: AssembledStep, other: AssembledStep) -> bool:
    is_same_batch = comparable.have_same_batch(step, other)
    return is_same_batch and not comparable.list_other_weights(Pair(step, other))
