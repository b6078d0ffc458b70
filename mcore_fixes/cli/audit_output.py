"""What `audit` prints for people: what it understood, the verdicts, and the next step."""

from __future__ import annotations

from .. import audit, projects
from ..audit import DEPENDS, EXPOSED, NOT_EXPOSED, Finding, Job
from ..engine import settings
from ..fix import Fix
from .output import say, say_beside

INDENT = 14
LAYOUT = {
    "TP": "tensor_model_parallel_size",
    "PP": "pipeline_model_parallel_size",
    "CP": "context_parallel_size",
    "EP": "expert_model_parallel_size",
    "DP": "data_parallel_size",
}


def show(jobs: list[Job], findings: list[Finding]) -> None:
    shown = [each for each in findings if not each.is_left_out]
    exposed = [each for each in shown if each.judgement.verdict == EXPOSED]
    allowed = [each for each in shown if each.judgement.only_if]
    undecided = [each for each in shown if each.judgement.missing]
    has_several = len(jobs) > 1
    if has_several:
        say(f"The input holds {len(jobs)} different jobs. Each verdict is that of the worst.\n")
    for job in jobs:
        _show_job(job, [*exposed, *allowed], has_several)

    for finding in exposed:
        _show_exposed(finding, has_several)
    if allowed:
        say(f"\nYour settings allow {len(allowed)}, worst first. The rest is in your data or code.")
    for finding in allowed:
        _show_allowed(finding)
    if undecided:
        advice = "Add the model's config.json, or flags after `--`."
        say(f"\nFor {len(undecided)}, the input does not say. {advice}")
    for fix, judgement, _ in undecided:
        say(f"{DEPENDS}: {fix.id} ({fix.damage.value})")
        say_beside("  missing", ", ".join(judgement.missing), INDENT)

    say(f"\n{NOT_EXPOSED}: {sum(f.judgement.verdict == NOT_EXPOSED for f in findings)} fixes")
    if left_out := [each.fix.id for each in findings if each.is_left_out]:
        text = f"No recipe meets these, but code of your own can: {', '.join(left_out)}."
        say_beside("left out", text, INDENT)
    for warning in audit.list_warnings(jobs):
        say_beside("warning", warning, INDENT)
    say()
    for step in _list_next_steps(jobs, exposed, [*allowed, *undecided]):
        say_beside("next", step, INDENT)


def _show_job(job: Job, findings: list[Finding], has_several: bool) -> None:
    recipe = job.recipe
    if has_several:
        say(f"{recipe.source.place}:")
    say(", ".join(f"{name} {version}" for name, version in job.versions.items() if version))
    trainer = "not recognised" if recipe.trainer == "other" else recipe.trainer
    say_beside("  trainer", f"{trainer}, from {recipe.source.form.value}", INDENT)
    sizes = [f"{short} {recipe.likely.get(name, 'unknown')}" for short, name in LAYOUT.items()]
    say_beside("  layout", ", ".join(sizes), INDENT)
    names = {name for each in findings for name in each.fix.setting_names()} - {*LAYOUT.values()}
    facts = {fact for each in findings for fact in each.judgement.facts}
    written = [f"{name}={recipe.likely[name]}" for name in sorted(names & recipe.likely.keys())]
    if mattered := [each for each in written if each in facts]:
        say_beside("  settings", ", ".join(mattered), INDENT)
    for remark in recipe.remarks:
        say_beside("  note", remark, INDENT)


def _show_exposed(finding: Finding, has_several: bool) -> None:
    fix, judgement, job = finding
    say(f"\n{EXPOSED}: {fix.id}" + (f", in {job.recipe.source.place}" if has_several else ""))
    say_beside("  because", judgement.because, INDENT)
    say_beside("  effect", fix.symptom, INDENT)
    upstream = "not fixed in any release" if fix.upstream == "pending" else fix.upstream
    say_beside("  upstream", upstream, INDENT)
    say_beside("  checkpoint", fix.checkpoints, INDENT)
    if fix.opt_in:
        say_beside("  opt-in", fix.opt_in, INDENT)


def _show_allowed(finding: Finding) -> None:
    fix, judgement, _ = finding
    say(f"{DEPENDS}: {fix.id} ({fix.damage.value})")
    say_beside("  effect", fix.symptom, INDENT)
    say_beside("  only if", "; or if ".join(judgement.only_if), INDENT)
    say_beside("  to check", _describe_check(fix), INDENT)


def _describe_check(fix: Fix) -> str:
    if fix.observable:
        return "Observe a run: `report` lists this fix if the run meets the bug."
    return "Observing cannot count it. Compare runs with the fix on and off by `check --against`."


def _list_next_steps(jobs: list[Job], exposed: list[Finding], open_: list[Finding]) -> list[str]:
    steps = []
    lines = dict.fromkeys(job.recipe.source.plugin_line for job in jobs)
    for line in filter(None, lines):
        which = "One of the jobs" if len(lines) > 1 else "The job"
        steps.append(
            f'{which} had the plugin loaded: "{line}" The verdicts are for a job without it. A fix '
            "that was in force cured its bug, and `mcore-fixes report` says which ones fired."
        )
    if exposed:
        steps.append(f"To cure what is exposed, set MCORE_FIXES_AUTOLOAD=1. {_upgrade(exposed)}")
    if open_:
        steps.append(
            f"To observe a run without changing it, set MCORE_FIXES_AUTOLOAD=1 {settings.OBSERVE}="
            f"all {settings.REPORT}=DIR, and then run `mcore-fixes report DIR`."
        )
    steps.append(
        f"audit knows only the listed bugs. To look for others, set {settings.RECORD}=DIR too, and "
        "run `mcore-fixes check DIR`."
    )
    return steps


def _upgrade(exposed: list[Finding]) -> str:
    endings = {each.fix.id: audit.find_ending_release(each) for each in exposed}
    lasting = [fix_id for fix_id, release in endings.items() if release is None]
    if len(lasting) == len(endings):
        return "No later release of megatron-core ends the exposure."
    release = max(filter(None, endings.values()), key=projects.minor)
    but = f", except to {', '.join(lasting)}" if lasting else ""
    return f"Or upgrade: megatron-core {release} ends the exposure{but}."
