"""Judging a recipe's settings by a fix's triggers."""

from __future__ import annotations

from typing import NamedTuple

from .. import triggers
from ..fix import Fix
from ..recipe.settings import Settings

EXPOSED, NOT_EXPOSED, DEPENDS = "exposed", "not exposed", "depends"


class Judgement(NamedTuple):
    verdict: str
    because: str


def judge(fix: Fix, settings: Settings, versions: triggers.Versions) -> Judgement:
    found = triggers.meets_bug(fix, settings, versions)
    if found.unknowns:
        given = f", given {', '.join(found.facts)}" if found.facts else ""
        return Judgement(DEPENDS, f"{'; '.join(found.unknowns)}{given}")
    return Judgement(EXPOSED if found.value else NOT_EXPOSED, ", ".join(found.facts))
