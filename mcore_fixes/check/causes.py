"""Which fixes could explain a finding."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from .. import triggers
from ..engine import registry
from ..record.files import GRADIENT, UPDATE, WEIGHT
from .assembling import AssembledStep
from .result import DIFFERS, NORM, Finding

IN_A_LAYER = "layer"  # the symptom of a bug in what a layer computes from its input


class Context(NamedTuple):
    settings: dict[str, Any]
    versions: triggers.Versions
    fixes_off: dict[str, bool]


def find_context(step: AssembledStep) -> Context:
    settings = dict(step.header.settings)
    if step.micro_batch_size:
        settings["micro_batch_size"] = step.micro_batch_size
    settings["megatron_bridge"] = "megatron-bridge" in step.header.versions
    versions = {name: step.header.versions.get(name) for name in (triggers.CORE, triggers.TE)}
    versions[triggers.TE] = versions[triggers.TE] or "0"
    return Context(settings, versions, step.fixes_off)


def name_fixes(findings: Sequence[Finding], contexts: Sequence[Context], of_all: str = "") -> None:
    """Of one model, in the run and then in the reference. Only a fix that was off explains one.

    `of_all` is the symptom, if all findings have the same.
    """
    first_symptoms = {_symptom(each) for each in findings if each.step == findings[0].step}
    known: dict[str, list[str]] = {}
    for finding in findings:
        symptom = of_all or _symptom(finding)
        if symptom not in known:
            runs = contexts if finding.kind == DIFFERS else contexts[:1]
            known[symptom] = _find_suspects({symptom}, runs)
            if finding.quantity in (WEIGHT, UPDATE):  # which a wrong norm or gradient leads to
                known[symptom] = known[symptom] or _find_suspects(first_symptoms | {NORM}, runs)
        finding.fixes = known[symptom]


def _symptom(finding: Finding) -> str:
    """As fixes declare it in `check_finds`."""
    if finding.kind == DIFFERS:
        return UPDATE if finding.quantity in (WEIGHT, UPDATE) else GRADIENT
    return finding.kind


def _find_suspects(symptoms: set[str], runs: Sequence[Context]) -> list[str]:
    """Those whose bugs a run surely met, or else those whose bugs it may have met."""
    sure, possible = [], []
    for fix in registry.fixes().values():
        for run in runs:
            if symptoms.isdisjoint(fix.check_finds) or fix.id not in run.fixes_off:
                continue
            found = triggers.is_triggered(fix, run.settings, run.versions)
            if run.fixes_off[fix.id] or (found.value and not found.unknowns):
                sure.append(fix.id)
            elif found.unknowns:
                possible.append(fix.id)
    return sorted(set(sure or possible))
