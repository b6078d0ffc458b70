"""Which fixes could explain a finding."""

from __future__ import annotations

from typing import Sequence

from .. import triggers
from ..engine import registry
from ..fix import Fix
from .assembling import AssembledStep
from .result import DIFFERS, GRADIENT, NORM, UPDATE, WEIGHT, Finding


def name_fixes(
    findings: Sequence[Finding], step: AssembledStep, reference: AssembledStep | None
) -> None:
    """The findings are those of one model. Only a fix that was not in force can explain one."""
    first_symptoms = {_symptom(each) for each in findings if each.step == findings[0].step}
    known: dict[str, list[str]] = {}
    for finding in findings:
        symptom = _symptom(finding)
        if symptom not in known:
            runs = [step, reference] if reference and finding.kind == DIFFERS else [step]
            known[symptom] = _find_suspects({symptom}, runs)
            if finding.quantity in (WEIGHT, UPDATE):  # which a wrong norm or gradient leads to
                known[symptom] = known[symptom] or _find_suspects(first_symptoms | {NORM}, runs)
        finding.fixes = known[symptom]


def _symptom(finding: Finding) -> str:
    """As fixes declare it in `check_finds`."""
    if finding.kind == DIFFERS:
        return GRADIENT if finding.quantity == GRADIENT else UPDATE
    return finding.kind


def _find_suspects(symptoms: set[str], runs: Sequence[AssembledStep]) -> list[str]:
    """Those whose bugs a run surely met, or else those whose bugs it may have met."""
    sure, possible = [], []
    for fix in registry.fixes().values():
        for run in runs:
            if symptoms.isdisjoint(fix.check_finds) or fix.id not in run.fixes_off:
                continue
            found = _is_triggered(fix, run)
            if run.fixes_off[fix.id] or (found.value and not found.unknowns):
                sure.append(fix.id)
            elif found.unknowns:
                possible.append(fix.id)
    return sorted(set(sure or possible))


def _is_triggered(fix: Fix, run: AssembledStep) -> triggers.Value:
    settings = dict(run.header.settings)
    if run.micro_batch_size:
        settings["micro_batch_size"] = run.micro_batch_size
    versions = {name: run.header.versions.get(name) for name in (triggers.CORE, triggers.TE)}
    versions[triggers.TE] = versions[triggers.TE] or "0"
    return triggers.is_triggered(fix, settings, versions)
