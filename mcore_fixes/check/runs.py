"""One model's steps in one folder, read one at a time."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from .. import projects
from ..engine import settings
from . import assembling, reading
from .assembling import AssembledStep
from .reading import Paths, Progress, StepId
from .result import CannotJudge


class Run:
    def __init__(
        self, folder: Path, model: int, paths: dict[int, Paths], progress: Progress
    ) -> None:
        self.folder, self.model, self.paths, self.progress = folder, model, paths, progress
        self._attempts: dict[int, tuple[float, str]] = {}  # by the step
        self._losses: dict[int, float | None] = {}
        self._skipped: set[int] = set()
        self._summary = ""

    def read(self, number: int) -> AssembledStep | None:
        """None if it was not recorded, or if the loss scaler skipped it."""
        if number not in self.paths:
            return None
        step = self.assemble(number)
        self._require_one_history(number, step)
        if step.header.was_skipped and step.header.has_loss_scale:
            self._skipped.add(number)
            return None
        if not step.tensors:
            why = next(iter(step.unplaced.values()), "the model has no parameters")
            raise CannotJudge(f"No tensor was recorded in {self.folder}, because {why}.")
        self._losses[number] = step.loss
        self._summary = self._summary or _summarize(step)
        return step

    def assemble(self, number: int) -> AssembledStep:
        ranks = reading.read_ranks(self.paths[number], self.progress)
        try:
            return assembling.assemble(StepId(self.model, number), ranks)
        except (LookupError, ValueError, TypeError) as error:
            raise CannotJudge(
                f"The records of step {number} in {self.folder} are not what mcore-fixes writes "
                f"({error!r}). Record the run again."
            ) from error

    def read_all(self) -> Iterator[AssembledStep]:
        yield from filter(None, map(self.read, self.paths))
        if not self._losses:
            raise CannotJudge(
                f"The loss scaler skipped every step in {self.folder}. Record later ones with "
                f"{settings.RECORD_STEPS}, or lower --initial-loss-scale."
            )

    def _require_one_history(self, number: int, step: AssembledStep) -> None:
        """A job that resumes may add later steps. One that starts anew leaves stale ones behind."""
        self._attempts[number] = step.header.started, step.header.attempt
        in_order = sorted(self._attempts)
        for earlier, later in zip(in_order, in_order[1:]):
            if self._attempts[later] < self._attempts[earlier]:
                raise reading.mixed_runs(next(iter(self.paths[later].values())))

    def describe(self, names_model: bool) -> list[str]:
        """Of the steps that have been read."""
        steps = [
            f"{number}" if loss is None else f"{number} (loss {loss:.6g})"
            for number, loss in sorted(self._losses.items())
        ]
        name = f"{self.folder}, model {self.model}" if names_model else self.folder
        text = f"{name}: {self._summary}. Steps: {', '.join(steps)}."
        if self._skipped:
            text += f" The loss scaler skipped {len(self._skipped)}."
        if (attempts := len(set(self._attempts.values()))) > 1:
            text += f" They are from {attempts} jobs or attempts, each later than the one before."
        return [text] if steps else []


def _summarize(step: AssembledStep) -> str:
    header = step.header
    layout = ", ".join(f"{name}={size}" for name, size in header.layout.items() if size > 1)
    versions = {name: each for name, each in header.versions.items() if name != "mcore-fixes"}
    job = f", from job {header.job!r}" if header.job else ""
    return (
        f"{len(step.tensors)} tensors at {layout or 'one rank'} in {header.precision}, "
        f"on {projects.describe_versions(versions)}{job}"
    )
