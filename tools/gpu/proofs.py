"""One fix on NCCL: its reproducer without the fix and with it, and its upstream-style test."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any, Iterator, Sequence

from mcore_fixes import projects, verify
from mcore_fixes.bundle import export
from mcore_fixes.fix import Fix

from .. import fingerprints, results
from .folder import Folder

FIRST = (
    "reduce-noncontiguous",
    "pipeline-dtype",
    "gather-noncontiguous",
    "fake-backend-validation",
)
REPRODUCER_DEADLINE, TEST_DEADLINE = 60, 240  # seconds, once the ranks have met


def release_of(project: str) -> str:
    return f"{project}=={(projects.version(project) or '').partition('+')[0]}"


def choose(fixes: Sequence[Fix]) -> list[verify.Case]:
    """Fixes with no result in the docs go first, and of those the ones that the release needs."""
    known = results.read()

    def urgency(case: verify.Case) -> tuple[bool, bool]:
        has_result = "nccl" in known.get(case.fix.id, {}).get(release_of(case.project), {})
        return has_result, not case.fix.affected[case.project].include_installed(case.project)

    return sorted(verify.find_cases(fixes, named=False), key=urgency)


def explain_skips(fixes: Sequence[Fix]) -> Iterator[str]:
    chosen = [case.fix for case in verify.find_cases(fixes, named=False)]
    for fix in (each for each in fixes if each not in chosen):
        installed = [project for project in fix.affected if projects.folder(project)]
        if not installed:
            yield f"{fix.id}, because {' or '.join(fix.affected)} is not installed"
        elif fix.lacks_its_other_project():
            yield f"{fix.id}, because {fix.only_with} is not installed"
        else:
            yield f"{fix.id}, because {release_of(installed[0])} lacks the code with the bug"


def prove(case: verify.Case, backend: str, folder: Folder) -> bool:
    fix, project = case
    command = ["mcore_fixes", "verify", fix.id, "--json", "--verbose", "--backend", backend]
    rows = json.loads(folder.run_module(*command, "--deadline", REPRODUCER_DEADLINE))["results"]
    [row] = [row for row in rows if row["project"] == project]
    cell: dict[str, Any] = {key: row[key] for key in ("verdict", "without_fix", "with_fix")}
    if row["with_fix"]:
        cell.update(_run_test(fix, backend, folder))
    else:
        cell["note"] = row["note"]
    folder.add("fix", fix.id, release=release_of(project), code=fingerprints.of_fix(fix), **cell)
    return cell["verdict"] in verify.PASSING and not cell.get("failures")


def _run_test(fix: Fix, backend: str, folder: Folder) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary:
        report = Path(temporary, "report.json")
        options = ["--nccl" if backend == "nccl" else "--spawn", "--deadline", TEST_DEADLINE]
        folder.run_module("tools.on_ranks", *options, "--report", report, export.test_of(fix))
        [outcome] = json.loads(report.read_text()).values()
    return {
        "tests": [outcome.get(kind, 0) for kind in ("passed", "skipped")],
        "failures": outcome.get("failures", []),
        "seconds": outcome["seconds"],
    }
