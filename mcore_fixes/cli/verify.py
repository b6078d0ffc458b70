"""`mcore-fixes verify`."""

from __future__ import annotations

import json
import os
import sys
import textwrap
from argparse import Namespace
from collections import Counter
from itertools import zip_longest
from typing import Sequence

from .. import projects, verify
from ..engine import settings, states
from ..engine.log import describe
from ..verify import placement
from .output import say

COLUMNS = {
    "fix": 28,
    "without the fix": 25,
    "with it": 15,
    "right": 15,
    "verdict": 13,
    "backend": 7,
}
DEADLINES = {"gloo": 30.0, "nccl": 120.0}


def run(arguments: Namespace) -> int:
    os.environ.pop(settings.STRICT, None)  # one failed fix must not stop the others' proof
    named = list({fix.id: fix for fix in arguments.fixes}.values())
    cases = verify.cases(named or list(states.fixes.values()), named=bool(named))
    required = [states.fixes[name] for name in arguments.require if name in states.fixes]
    cases += [case for case in verify.cases(required, named=True) if case not in cases]
    absent = [n for n in arguments.require if n in projects.PROJECTS and not projects.folder(n)]
    if absent:
        return _give_up(arguments, f"{absent[0]} is required, but it is not installed")
    unchecked = [fix for fix in named + required if all(fix is not found for found, _ in cases)]
    if unchecked or not cases:
        wanted = {p: None for fix in unchecked for p in fix.affected} or ["megatron-core"]
        what = ", ".join(fix.id for fix in unchecked) or "any fix"
        return _give_up(arguments, f"nothing to check for {what}: install {' or '.join(wanted)}")
    try:
        where = placement.here(arguments.backend)
    except placement.NoBackend as error:
        return _give_up(arguments, str(error))
    except Exception as error:
        return _give_up(arguments, f"torch must be installed and working, but {describe(error)}")

    # Under torchrun all ranks follow the first one's list, whatever their own images hold.
    agreed = where.share([[(fix.id, project) for fix, project in cases]])[0]
    cases = [(states.fixes[fix_id], project) for fix_id, project in agreed]
    remarks = [where.remark] if where.remark else []
    if where.backend == "gloo" and projects.folder("transformer-engine"):
        remarks.append("On gloo, Transformer Engine's compiled kernels are not loaded or checked.")
    shows_table = where.rank == 0 and not arguments.json
    if shows_table:
        say(", ".join(f"{name} {version}" for name, version in projects.installed().items()))
        for remark in remarks:
            say(remark)
        _print_row(list(COLUMNS))
    rows = []
    deadline = arguments.deadline or DEADLINES[where.backend]
    for row in verify.run(cases, where, deadline, arguments.verbose):
        rows.append(row)
        if shows_table:
            is_second = next(iter(states.fixes[row.id].affected)) != row.project
            name = f"{row.id} ({row.project})" if is_second else row.id
            _print_row([name, row.without_fix, row.with_fix, row.right, row.verdict, row.backend])
            if row.note:
                say(f"    note: {row.note}")

    verdicts = Counter(row.verdict for row in rows)
    ok = verdicts.keys() <= set(verify.PASSING)
    if ok and not any(row.with_fix for row in rows):
        print(
            "mcore-fixes: nothing ran, as these releases lack the code or need a GPU",
            file=sys.stderr,
        )
        ok = False
    proved = [row for row in rows if row.verdict in (verify.CURED, verify.NOT_AFFECTED)]
    for name in arguments.require:
        if not any(name == row.id or (name == row.project and row.with_fix) for row in proved):
            print(f"mcore-fixes: {name} is required, but was not proved here", file=sys.stderr)
            ok = False
    if shows_table:
        say(", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))
    elif where.rank == 0:
        _print_json(ok, rows, remarks)
    where.leave()
    return 0 if ok else 1


def _give_up(arguments: Namespace, why: str) -> int:
    print(f"mcore-fixes: {why}", file=sys.stderr)
    if arguments.json:
        _print_json(False, [], [])
    return 1


def _print_json(ok: bool, rows: Sequence[verify.Row], remarks: Sequence[str]) -> None:
    report = {"ok": ok, "versions": projects.installed(), "remarks": remarks}
    say(json.dumps({**report, "results": [row._asdict() for row in rows]}, indent=2))


def _print_row(cells: Sequence[str]) -> None:
    widths = COLUMNS.values()
    wrapped = [
        textwrap.wrap(cell, width, break_on_hyphens=False) for cell, width in zip(cells, widths)
    ]
    for line in zip_longest(*wrapped, fillvalue=""):
        say("  ".join(part.ljust(width) for part, width in zip(line, widths)).rstrip())
