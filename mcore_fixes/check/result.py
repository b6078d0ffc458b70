"""What `check` finds, what it leaves unchecked, and why it may be unable to judge."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

REPLICAS, NORM, NO_GRADIENT, NOT_FINITE = "replicas", "norm", "no-gradient", "not-finite"
DIFFERS = "differs"


class CannotJudge(Exception):
    """The message gives the cause and the way out, in sentences."""


@dataclass
class Finding:
    kind: str
    tensor: str | None  # or a block; None for the norm and the mean loss
    step: int
    model: int
    # weight, gradient, update, norm or loss; of a block: forward, routing or backward
    quantity: str
    distance: float | None = None  # relative to the reference's norm, or to the first copy's
    scale: float | None = None  # the projection on the reference, which rounding leaves at 1
    allowed: float | None = None  # how far rounding could have moved whichever of those is off
    ranks: list[int] = field(default_factory=list)
    detail: str = ""  # in sentences
    cause: str = ""  # a sentence, where the pattern of the findings suggests one
    fixes: list[str] = field(default_factory=list)


class NotChecked(NamedTuple):
    model: int
    tensor: str | None
    reason: str  # a sentence


class JudgedBlock(NamedTuple):
    """For a router, `distance` is the share of the tokens that go to other experts."""

    name: str
    quantity: str
    distance: float
    allowed: float
    scale: float
    allowed_scale: float  # its distance from 1

    @property
    def departs(self) -> bool:
        return not (self.distance <= self.allowed and abs(self.scale - 1) <= self.allowed_scale)


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)  # of each step, in the order of causes
    not_checked: list[NotChecked] = field(default_factory=list)
    cannot_judge: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # what was read, and what else to know
    sensitivity: list[str] = field(default_factory=list)  # how small an error would have shown
    # These two are of the step that departs, or else of the first that was compared.
    blocks: list[JudgedBlock] = field(default_factory=list)  # in the order in which they ran
    distances: dict[str, float] = field(default_factory=dict)  # of the gradients, by name

    def add(self, each: Finding | NotChecked) -> None:
        if isinstance(each, Finding):
            self.findings.append(each)
        else:
            self.not_checked.append(each)

    @property
    def exit_status(self) -> int:
        if self.findings:
            return 1
        return 2 if self.cannot_judge else 0
