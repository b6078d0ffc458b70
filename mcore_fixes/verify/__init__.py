"""The proof: each fix's reproducer on real ranks, without the fix and with it."""

from __future__ import annotations

import json
import tempfile
from contextlib import ExitStack
from typing import Any, Iterator, NamedTuple, Sequence

from .. import projects
from ..engine import settings, states
from ..fix import Fix
from .host import Host
from .launch import ABSENT, CRASH, ERROR, UNCHECKED, VALUE, Result
from .placement import Placement

CURED = "cured"
NOT_AFFECTED = "not affected"
STILL_WRONG = "still wrong"
COULD_NOT_RUN = "could not run"
NOT_CHECKED = "not checked"
PASSING = (CURED, NOT_AFFECTED, NOT_CHECKED)


class Row(NamedTuple):
    id: str
    project: str
    version: str | None
    verdict: str
    without_fix: str = ""
    with_fix: str = ""
    right: str = ""
    backend: str = ""
    note: str = ""


def cases(fixes: Sequence[Fix], named: bool) -> list[tuple[Fix, str]]:
    """Each fix with each installed project that it concerns. Named fixes are always tried."""
    found = []
    for fix in fixes:
        for project, releases in fix.affected.items():
            if projects.folder(project) is None:
                continue
            too_old = releases.start_after(projects.version(project))
            if named or not (too_old or states.lacks_the_code(fix, project)):
                found.append((fix, project))
    return found


def run(
    chosen: Sequence[tuple[Fix, str]], placement: Placement, deadline: float, verbose: bool
) -> Iterator[Row]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="mcore-fixes-"))
        hosts = [
            stack.enter_context(Host(plugin, placement, folder, verbose))
            for plugin in (False, True)
        ]
        for fix, project in chosen:
            row = Row(fix.id, project, projects.version(project), COULD_NOT_RUN)
            yield _prove(row, fix, hosts, placement, deadline)


def _prove(row: Row, fix: Fix, hosts: list[Host], placement: Placement, deadline: float) -> Row:
    for host in hosts:
        host.start_loading(fix.id, row.project)  # the slow part, so both at once
    loaded = placement.share([host.wait_until_loaded() for host in hosts])
    for kind, text in loaded:
        if kind != VALUE:
            is_absent = kind == ABSENT and states.may_lack(fix, row.project)
            if is_absent or states.lacks_the_code(fix, row.project):
                return row._replace(verdict=NOT_AFFECTED, note=text)
            return row._replace(
                verdict=NOT_CHECKED if kind == UNCHECKED else row.verdict, note=text
            )

    about = loaded[-1].content
    row = row._replace(right=_show(about["right"]), backend=about["backend"] or placement.backend)
    if about["ranks"] > placement.most_ranks:
        return row._replace(note=f"it needs {about['ranks']} ranks; give torchrun more")
    if placement.backend == "gloo":
        deadline = min(deadline, about["deadline"] or deadline)
    for host in hosts:
        host.start_running(about["ranks"], deadline)
    without, with_fix = (placement.share(host.wait_for_results(deadline)) for host in hosts)
    row = row._replace(without_fix=_seen(without), with_fix=_seen(with_fix))

    state = [result.content["status"] for result in loaded[1::2]]  # of each host with the plugin
    amiss = [s for s in state if s["state"] in (states.DISABLED, states.FAILED)]
    verdict = verdict_of(without, with_fix, about["right"])
    notes = [about["note"]]
    if amiss and verdict != NOT_AFFECTED:
        notes.append("the fix is {state}: {reason}".format(**amiss[0]))
    elif verdict == CURED:
        is_off = fix.opt_in and fix.id in states.observing
        notes += [fix.limit, is_off and f"it is opt-in, and off here: see {settings.ENABLE}"]
    return row._replace(verdict=verdict, note="; ".join(filter(None, notes)))


def verdict_of(without: list[Result], with_fix: list[Result], right: Any) -> str:
    """A crash or a hang counts as a wrong result; an unexpected exception proves nothing."""

    def is_right(results: list[Result]) -> bool:
        return _seen(results) == _show(right) and all(r.kind == VALUE for r in results)

    if _broke(with_fix):
        return COULD_NOT_RUN
    if not is_right(with_fix):
        return STILL_WRONG
    if _broke(without):
        return COULD_NOT_RUN
    return NOT_AFFECTED if is_right(without) else CURED


def _broke(results: list[Result]) -> bool:
    """Errors next to a crash are its echo. A hang next to an error is the echo, as on NCCL."""
    kinds = {result.kind for result in results}
    return ERROR in kinds and CRASH not in kinds


def _seen(results: list[Result]) -> str:
    """The distinct results of the ranks, without echoes."""
    if _broke(results):
        telling = [next(result for result in results if result.kind == ERROR)]
    else:
        telling = [result for result in results if result.kind not in (VALUE, ERROR)] or results
    return " / ".join(dict.fromkeys(_show(r.content) for r in telling if r.content is not None))


def _show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
