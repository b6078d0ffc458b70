"""`mcore-fixes verify`."""

from __future__ import annotations

import json
import os
import textwrap
from argparse import Namespace
from collections import Counter
from itertools import zip_longest
from typing import Sequence

from .. import projects, verify
from ..engine import registry, settings
from ..engine.log import describe
from ..ranks import placement
from ..verify import Case, Row
from . import require
from .output import complain, say

COLUMN_WIDTHS = {
    "fix": 28,
    "without the fix": 25,
    "with it": 15,
    "right": 15,
    "verdict": 13,
    "backend": 7,
}
DEADLINES = {"gloo": 30.0, "nccl": 120.0}


class CannotStart(Exception):
    """The message says what to install or change."""


def run(arguments: Namespace) -> int:
    os.environ.pop(settings.STRICT, None)  # one failed fix must not stop the proof of the others
    try:
        cases = _choose_cases(arguments)
        where = _choose_placement(arguments.backend)
    except CannotStart as error:
        complain(error)
        if arguments.json:
            _print_json(False, [], [])
        return 1

    # Under torchrun all ranks follow the first one's list, whatever their own images hold.
    agreed = where.share([[(case.fix.id, case.project) for case in cases]])[0]
    cases = [Case(registry.fixes()[fix_id], project) for fix_id, project in agreed]
    remarks = [where.remark] if where.remark else []
    if where.backend == "gloo" and projects.folder("transformer-engine"):
        remarks.append("On gloo, Transformer Engine's compiled kernels are not loaded or checked.")
    shows_table = where.rank == 0 and not arguments.json
    if shows_table:
        say("\n".join([projects.describe_versions(projects.installed()), *remarks]))
        _print_cells(list(COLUMN_WIDTHS))
    rows = []
    deadline = arguments.deadline or DEADLINES[where.backend]
    for row in verify.run(cases, where, deadline, arguments.verbose):
        rows.append(row)
        if shows_table:
            _print_row(row)

    problems = _list_problems(rows, arguments.require)
    for problem in problems:
        complain(problem)
    is_ok = not problems and all(row.verdict in verify.PASSING for row in rows)
    if shows_table:
        verdicts = Counter(row.verdict for row in rows)
        say(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    elif where.rank == 0:
        _print_json(is_ok, rows, remarks)
    where.leave()
    return 0 if is_ok else 1


def _choose_cases(arguments: Namespace) -> list[Case]:
    for project in require.required_projects(arguments.require):
        if not projects.folder(project):
            raise CannotStart(f"{project} is required, but it is not installed.")
    named = [*arguments.fixes, *require.named_fixes(arguments.require)]
    unnamed = require.default_fixes(arguments.require)
    if not arguments.fixes:
        unnamed = list(registry.fixes().values())
    found = [*verify.find_cases(unnamed, named=False), *verify.find_cases(named, named=True)]
    cases = list(dict.fromkeys(found))

    without_case = [fix for fix in named if all(fix is not case.fix for case in cases)]
    if without_case:
        fix = without_case[0]
        raise CannotStart(f"nothing to check for {fix.id}: install {' or '.join(fix.affected)}.")
    if not cases:
        raise CannotStart("nothing to check for any fix: install megatron-core.")
    return cases


def _choose_placement(backend: str | None) -> placement.Placement:
    try:
        return placement.here(backend)
    except placement.NoBackend as error:
        raise CannotStart(error) from error
    except Exception as error:
        raise CannotStart(f"torch must be installed and working, but {describe(error)}") from error


def _list_problems(rows: Sequence[Row], required: Sequence[str]) -> list[str]:
    """What fails the command, besides a verdict."""
    problems = require.problems_with_variables(required)
    if all(row.verdict in verify.PASSING and not row.with_fix for row in rows):
        problems.append("nothing ran, as these releases lack the code or need a GPU.")
    proved = [row for row in rows if row.verdict in (verify.CURED, verify.NOT_AFFECTED)]
    unproved = [
        project
        for project in require.required_projects(required)
        if not any(row.project == project and row.with_fix for row in proved)
    ]
    needed = [fix for fix in require.default_fixes(required) if not require.is_spared(fix)]
    for fix in [*require.named_fixes(required), *needed]:
        if not any(row.id == fix.id for row in proved):
            unproved.append(fix.id)
    return problems + [f"{name} is required, but was not proved here." for name in unproved]


def _print_json(is_ok: bool, rows: Sequence[Row], remarks: Sequence[str]) -> None:
    about = {"ok": is_ok, "versions": projects.installed(), "remarks": remarks}
    say(json.dumps({**about, "results": [row._asdict() for row in rows]}, indent=2))


def _print_row(row: Row) -> None:
    main_project = next(iter(registry.fixes()[row.id].affected))
    name = row.id if row.project == main_project else f"{row.id} ({row.project})"
    _print_cells([name, row.without_fix, row.with_fix, row.right, row.verdict, row.backend])
    if row.note:
        say(f"    note: {row.note}")


def _print_cells(cells: Sequence[str]) -> None:
    widths = COLUMN_WIDTHS.values()
    wrapped = [
        textwrap.wrap(cell, width, break_on_hyphens=False) for cell, width in zip(cells, widths)
    ]
    for line in zip_longest(*wrapped, fillvalue=""):
        say("  ".join(part.ljust(width) for part, width in zip(line, widths)).rstrip())
