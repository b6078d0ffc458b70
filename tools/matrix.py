"""Run `verify` and the upstream-style tests on every release, and check the declared ranges.

    python -m tools.matrix [PROJECT==VERSION ...]

Writes what it measured into docs/compatibility.md.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from typing import NamedTuple

from mcore_fixes import projects, states, verify
from mcore_fixes.fix import Fix

from .check_patches import run_tests
from .environments import ALL, ROOT, release, setup_of

PAGE = ROOT / "docs" / "compatibility.md"
NOT_RUN = "not run"
# The tests build GPTModel, which before this release cannot be imported without Transformer Engine.
FIRST_TESTED_MEGATRON = (0, 8)


class Measured(NamedTuple):
    row: str  # for the table
    problems: list[str]


def fixes_of(project: str) -> list[Fix]:
    return [fix for fix in states.fixes.values() if project in fix.affected]


def measure(project: str, version: str) -> Measured:
    setup = setup_of(project, version)
    is_ancient = project == "megatron-core" and projects.minor(version) < FIRST_TESTED_MEGATRON
    # Otherwise all of them, so that a range which starts too late is caught too.
    tried = [
        f
        for f in fixes_of(project)
        if not (is_ancient and f.affected[project].start_after(version))
    ]
    done = setup.run("-m", "mcore_fixes", "verify", "--json", *(fix.id for fix in tried))
    results = {r["id"]: r for r in json.loads(done.stdout)["results"] if r["project"] == project}

    problems = []
    for fix in tried:
        result = results[fix.id]
        declared = verify.CURED if fix.affected[project].include(version) else verify.NOT_AFFECTED
        if result["verdict"] != declared:
            problems.append(f"{fix.id} is declared for {fix.affected[project]}, but: {result}")

    tests = NOT_RUN
    ran = [fix for fix in tried if results[fix.id]["with_fix"]]
    if ran and not is_ancient:
        outcomes = run_tests(setup, ran)
        problems += [f"{id_}: {o['failures']}" for id_, o in outcomes.items() if "failures" in o]
        counts = (sum(o.get(kind, 0) for o in outcomes.values()) for kind in ("passed", "skipped"))
        tests = "{} / {}".format(*counts)

    torch = re.findall(r"torch==(\S+)", setup.base.requirements)[0]
    verdicts = [results[f.id]["verdict"] if f.id in results else NOT_RUN for f in fixes_of(project)]
    return Measured(_row([version, f"{setup.base.python}, {torch}", *verdicts, tests]), problems)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(project: str) -> list[str]:
    """The rows that the page has for `project`."""
    return _section(project).findall(PAGE.read_text())[0].splitlines()[2:]  # type: ignore[no-any-return]


def _section(project: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=^## {project}\n\n)(?:\|.*\n)*", re.MULTILINE)


def record(project: str, row: str) -> None:
    rows = {line.split()[1]: line for line in [*table(project), row]}
    names = ["Release", "Python, torch", *(fix.id for fix in fixes_of(project)), "Tests"]
    lines = [_row(names), _row(["---"] * len(names))]
    lines += [rows[each] for each in sorted(rows, key=projects.minor)]
    PAGE.write_text(_section(project).sub("\n".join(lines) + "\n", PAGE.read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("releases", nargs="*", type=release, help="default: all")
    failed = False
    for project, version in parser.parse_args().releases or ALL:
        row, problems = measure(project, version)
        print(project, row, *problems, sep="\n  " if problems else " ", flush=True)
        if problems:
            failed = True
        else:
            record(project, row)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
