"""The proof: each fix's reproducer on real ranks, without the fix and with it."""

from __future__ import annotations

import json
import tempfile
import time
from contextlib import ExitStack
from typing import Iterator, NamedTuple, Sequence

from .. import projects
from ..engine import states
from ..engine.registry import DISABLED, FAILED, NOT_NEEDED, State
from ..fix import Fix
from ..ranks.launch import CRASH, ERROR, VALUE, Result
from ..ranks.placement import Placement
from .host import ABSENT, UNCHECKED, Host, Loaded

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


class Case(NamedTuple):
    fix: Fix
    project: str


def find_cases(fixes: Sequence[Fix], named: bool) -> list[Case]:
    """Each fix with each installed project that it concerns. Named fixes are always tried."""
    cases = [Case(fix, p) for fix in fixes for p in fix.affected if projects.folder(p)]
    return [case for case in cases if named or not (_is_too_old(case) or _lacks_the_code(case))]


def _is_too_old(case: Case) -> bool:
    return case.fix.affected[case.project].start_after(projects.version(case.project))


def _lacks_the_code(case: Case) -> bool:
    if case.fix.lacks_its_other_project():
        return True
    has_a_module = any(map(projects.has_module, case.fix.modules(case.project)))
    return not has_a_module and _may_lack_the_feature(case)


def _may_lack_the_feature(case: Case) -> bool:
    return states.explain_missing_code(case.fix, case.project) is not None


def run(
    cases: Sequence[Case], placement: Placement, deadline: float, verbose: bool
) -> Iterator[Row]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="mcore-fixes-"))
        without_plugin = stack.enter_context(Host(False, placement, folder, verbose))
        with_plugin = stack.enter_context(Host(True, placement, folder, verbose))
        for case in cases:
            yield _prove(case, [without_plugin, with_plugin], placement, deadline)


def _prove(case: Case, hosts: list[Host], placement: Placement, deadline: float) -> Row:
    row = Row(case.fix.id, case.project, projects.version(case.project), COULD_NOT_RUN)
    for host in hosts:
        host.start_loading(case.fix.id, case.project)  # the slow part, so both at once
    # Each has one result for each process that runs `verify`.
    loaded_without, loaded_with = (placement.share([host.wait_until_loaded()]) for host in hosts)
    for result in [*loaded_without, *loaded_with]:
        if result.kind != VALUE:
            return row._replace(verdict=_verdict_if_not_loaded(case, result), note=result.content)

    reproducer: Loaded = loaded_with[-1].content
    row = row._replace(
        right=_show(reproducer.right), backend=reproducer.backend or placement.backend
    )
    if reproducer.ranks > placement.most_ranks:
        return row._replace(note=f"It needs {reproducer.ranks} ranks. Give torchrun more.")
    if placement.backend == "gloo" and reproducer.deadline:
        without, with_fix = _run_expecting_a_hang(hosts, reproducer, placement, deadline)
    else:
        for host in hosts:
            host.start_running(reproducer.ranks, deadline)
        without, with_fix = (placement.share(host.wait_for_results(deadline)) for host in hosts)

    verdict = verdict_of(without, with_fix, reproducer.right)
    states_with_plugin = [each.content.state for each in loaded_with]
    notes = [reproducer.note, *_notes_on(case.fix, verdict, states_with_plugin)]
    return row._replace(
        verdict=verdict,
        without_fix=_describe(without),
        with_fix=_describe(with_fix),
        note=" ".join(filter(None, notes)),
    )


def _run_expecting_a_hang(
    hosts: list[Host], reproducer: Loaded, placement: Placement, deadline: float
) -> tuple[list[Result], list[Result]]:
    """The reproducer's short deadline saves time, but on a busy machine it would prove nothing."""
    without_plugin, with_plugin = hosts
    start = time.monotonic()
    with_plugin.start_running(reproducer.ranks, deadline)
    with_fix = placement.share(with_plugin.wait_for_results(deadline))
    slowest = max(placement.share([time.monotonic() - start]))
    if reproducer.deadline and slowest < reproducer.deadline / 2:
        deadline = min(deadline, reproducer.deadline)
    without_plugin.start_running(reproducer.ranks, deadline)
    return placement.share(without_plugin.wait_for_results(deadline)), with_fix


def _verdict_if_not_loaded(case: Case, result: Result) -> str:
    if (result.kind == ABSENT and _may_lack_the_feature(case)) or _lacks_the_code(case):
        return NOT_AFFECTED
    return NOT_CHECKED if result.kind == UNCHECKED else COULD_NOT_RUN


def _notes_on(fix: Fix, verdict: str, found: list[State]) -> list[str]:
    not_in_force = [state for state in found if state.name in (DISABLED, FAILED, NOT_NEEDED)]
    if not_in_force and verdict not in (NOT_AFFECTED, CURED):
        return [f"The fix is {not_in_force[0].name}. {not_in_force[0].reason}"]
    notes = [fix.limit] if verdict == CURED and fix.limit else []
    return notes


def verdict_of(without: list[Result], with_fix: list[Result], right: object) -> str:
    """A crash or a hang counts as a wrong result; an unexpected exception proves nothing."""

    def is_right(results: list[Result]) -> bool:
        return _describe(results) == _show(right) and all(r.kind == VALUE for r in results)

    if _raised(with_fix):
        return COULD_NOT_RUN
    if not is_right(with_fix):
        return STILL_WRONG
    if _raised(without):
        return COULD_NOT_RUN
    return NOT_AFFECTED if is_right(without) else CURED


def _raised(results: list[Result]) -> bool:
    """Whether an exception came first. A crash makes other ranks raise, and an exception hang."""
    kinds = {result.kind for result in results}
    return ERROR in kinds and CRASH not in kinds


def _describe(results: list[Result]) -> str:
    """The distinct results of the ranks, without those that only follow from another's failure."""
    crashes_and_hangs = [result for result in results if result.kind not in (VALUE, ERROR)]
    if _raised(results):
        telling = [next(result for result in results if result.kind == ERROR)]
    elif crashes_and_hangs:
        telling = crashes_and_hangs
    else:
        telling = results
    return " / ".join(dict.fromkeys(_show(r.content) for r in telling if r.content is not None))


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
