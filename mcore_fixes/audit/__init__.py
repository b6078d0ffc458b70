"""Judging a recipe's settings by a fix's triggers."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

from .. import projects, triggers
from ..fix import Damage, Fix, Releases, When
from ..recipe import Recipe
from ..recipe.settings import Settings
from ..releases import TESTED
from ..triggers import CORE, Versions

EXPOSED, NOT_EXPOSED, DEPENDS = "exposed", "not exposed", "depends"
# What has no fix, because it is a choice of objective.
CHOICES = {
    When("num_experts and 'seq_aux_loss' in moe_router_load_balancing_type"): (
        "If the trainer packs sequences, seq_aux_loss balances each packed row and not each "
        "document. See docs/known-bugs.md."
    ),
    When("mtp_num_layers and calculate_per_token_loss", Releases("0.17")): (
        "MTP's per-token loss is normalised by each DP rank's own count of targets. See "
        "docs/known-bugs.md."
    ),
}


class Judgement(NamedTuple):
    verdict: str
    facts: tuple[str, ...]  # the settings and releases that decide it
    only_if: tuple[str, ...] = ()  # if the settings allow the bug: what else it takes
    missing: tuple[str, ...] = ()  # if they do not decide that: what the input lacks

    @property
    def because(self) -> str:
        reasons = [f"only if {each}" for each in self.only_if]
        if self.missing:
            reasons.append(f"the input does not give {', '.join(self.missing)}")
        if not reasons:
            return ", ".join(self.facts)
        return "; or ".join(reasons) + (f", given {', '.join(self.facts)}" if self.facts else "")

    @property
    def urgency(self) -> int:
        """0 is the most urgent."""
        return [EXPOSED, DEPENDS, NOT_EXPOSED].index(self.verdict) * 2 + bool(self.missing)


class Job(NamedTuple):
    recipe: Recipe
    versions: Versions


class Finding(NamedTuple):
    fix: Fix
    judgement: Judgement
    job: Job  # the one that fares worst

    @property
    def is_left_out(self) -> bool:
        return self.fix.needs_own_code and self.judgement.verdict == DEPENDS


def judge(fix: Fix, settings: Settings, versions: Versions) -> Judgement:
    found = triggers.is_triggered(fix, settings, versions)
    if not found.unknowns:
        return Judgement(EXPOSED if found.value else NOT_EXPOSED, found.facts)

    def by_settings_alone(chosen: Sequence[When]) -> triggers.Value:
        plain = [trigger._replace(only_if="") for trigger in chosen]
        return triggers.is_triggered(replace(fix, triggers=plain), settings, versions)

    together = by_settings_alone(fix.triggers)
    if together.unknowns:
        return Judgement(DEPENDS, together.facts, missing=together.unknowns)
    alone = [(trigger.only_if, by_settings_alone([trigger])) for trigger in fix.triggers]
    allowed = [only_if for only_if, value in alone if value.value and not value.unknowns]
    return Judgement(DEPENDS, together.facts, only_if=tuple(dict.fromkeys(allowed)))


def judge_job(fix: Fix, job: Job) -> Judgement:
    """A script's fallbacks can expose a run, but cannot clear it."""
    views = (job.recipe.likely, job.recipe.settings)
    return min((judge(fix, view, job.versions) for view in views), key=lambda each: each.urgency)


def judge_all(fixes: Sequence[Fix], jobs: Sequence[Job]) -> list[Finding]:
    """The most urgent first, and among those the worst damage."""
    findings = []
    for fix in fixes:
        by_job = [Finding(fix, judge_job(fix, job), job) for job in jobs]
        findings.append(min(by_job, key=lambda each: each.judgement.urgency))
    return sorted(findings, key=lambda f: (f.judgement.urgency, list(Damage).index(f.fix.damage)))


def find_ending_release(finding: Finding) -> str | None:
    """The first later megatron-core on which the same job is not exposed."""
    recipe, versions = finding.job
    for row in TESTED:
        if row.project == CORE and projects.minor(row.version) > projects.minor(
            str(versions[CORE])
        ):
            later = {**versions, CORE: row.version}
            if judge(finding.fix, recipe.likely, later).verdict != EXPOSED:
                return "{}.{}".format(*projects.minor(row.version))
    return None


def list_warnings(jobs: Sequence[Job]) -> list[str]:
    """Of the known bugs that have no fix."""
    return [
        sentence
        for trigger, sentence in CHOICES.items()
        if any(triggers.holds(trigger, job.recipe.settings, job.versions).value for job in jobs)
    ]
