"""What `check` finds, what it leaves unchecked, and why it may be unable to judge."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

REPLICAS, NORM, NO_GRADIENT, NOT_FINITE = "replicas", "norm", "no-gradient", "not-finite"
DIFFERS = "differs"
WEIGHT, GRADIENT, UPDATE, LOSS = "weight", "gradient", "update", "loss"


class CannotJudge(Exception):
    """The message gives the cause and the way out, in sentences."""


@dataclass
class Finding:
    kind: str
    tensor: str | None  # None for the norm and the loss
    step: int
    model: int
    quantity: str
    distance: float | None = None  # relative to the reference's norm, or to the first copy's
    scale: float | None = None  # the projection on the reference, which rounding leaves at 1
    ranks: list[int] = field(default_factory=list)
    detail: str = ""  # in sentences
    fixes: list[str] = field(default_factory=list)


class NotChecked(NamedTuple):
    model: int
    tensor: str | None
    reason: str  # a sentence


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)  # of each step, in backward order
    not_checked: list[NotChecked] = field(default_factory=list)
    cannot_judge: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # what was read, and what else to know
    # Of the step that tells the most: each gradient's distance from the reference's, by name.
    distances: dict[str, float] = field(default_factory=dict)

    @property
    def exit_status(self) -> int:
        if self.findings:
            return 1
        return 2 if self.cannot_judge else 0
