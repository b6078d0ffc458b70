"""`mcore-fixes audit`."""

from __future__ import annotations

import json
from argparse import Namespace

from .. import audit, projects, recipe
from ..audit import DEPENDS, EXPOSED, Finding, Job, versions
from ..engine import registry
from ..recipe import hugging_face
from ..recipe.settings import FORMS, Unreadable
from ..triggers import CORE, TE
from . import audit_output
from .output import complain, say

UNREADABLE = 2  # the exit status, as for wrong arguments


def run(arguments: Namespace) -> int:
    try:
        jobs = _read_jobs(arguments)
    except (Unreadable, OSError) as error:
        why = str(error)
        if isinstance(error, OSError):
            is_the_models = arguments.model and str(arguments.model) in str(error.filename)
            why = f"{error.strerror}{f': {error.filename}' if is_the_models else ''}. {FORMS}"
        complain(f"cannot audit {arguments.path or 'that'}: {why}")
        return UNREADABLE

    findings = audit.judge_all(list(registry.fixes().values()), jobs)
    if arguments.json:
        say(json.dumps(_as_json(jobs, findings), indent=2))
    else:
        audit_output.show(jobs, findings)
    failing = (EXPOSED, DEPENDS) if arguments.fail_on == DEPENDS else (EXPOSED,)
    return int(any(f.judgement.verdict in failing and not f.is_left_out for f in findings))


def _read_jobs(arguments: Namespace) -> list[Job]:
    if not (arguments.path or arguments.flags):
        raise Unreadable(f"give one file or folder, or flags. {FORMS}")
    if arguments.release:
        versions.check_release(arguments.release)
    given = {CORE: arguments.release, TE: arguments.transformer_engine}
    jobs = []
    release = arguments.release or projects.version(CORE)
    path, model = arguments.path, arguments.model
    if path and path.name == hugging_face.NAME and (model or arguments.flags):
        path, model = model, path
    for each in recipe.read(path, arguments.flags, arguments.trainer, release, model):
        chosen, remarks = versions.choose(each.source.versions, given)
        jobs.append(Job(each._replace(remarks=[*remarks, *each.remarks]), chosen))
    return jobs


def _as_json(jobs: list[Job], findings: list[Finding]) -> dict[str, object]:
    return {
        "jobs": [
            {
                "place": each.source.place,
                "trainer": each.trainer,
                "versions": chosen,
                "settings": dict(sorted(each.settings.items())),
                "plugin_line": each.source.plugin_line,
                "remarks": each.remarks,
            }
            for each, chosen in jobs
        ],
        "warnings": audit.list_warnings(jobs),
        "results": [
            {
                "id": finding.fix.id,
                "verdict": finding.judgement.verdict,
                "because": finding.judgement.because,
                "damage": finding.fix.damage.value,
                "only_if": finding.judgement.only_if,
                "missing": finding.judgement.missing,
                "left_out": finding.is_left_out,
                "job": jobs.index(finding.job),
            }
            for finding in findings
        ],
    }
