"""What became of each fix, and why. Worked out on each request, since other code may interfere."""

from __future__ import annotations

import sys
from collections import Counter
from types import ModuleType
from typing import Any, Iterable, NamedTuple

from .. import projects
from ..fix import Fix, Function, NotNeeded, Place, Target
from . import layers, settings
from .log import describe, warn_once

WAITING = "waiting"
APPLIED = "applied"
NOT_NEEDED = "not needed"
DISABLED = "disabled"
FAILED = "failed"
# Of a place only. For its fix these mean failed, unless the release is an excuse.
NO_MODULE = "no module"
NO_FUNCTION = "no function"
CHANGED = "changed"  # it has other parameters, or its module does not import
MISSING = (CHANGED, NO_FUNCTION, NO_MODULE)

MAY_BE_THERE = "the fault may be there"


class Outcome(NamedTuple):
    state: str
    reason: str
    function: Function | None = None  # our wrapper, or the function that was found to be right


fixes: dict[str, Fix] = {}
disabled: set[str] = set()
observing: dict[str, str] = {}  # by fix: the setting that makes it so
hits: Counter[str] = Counter()
halted: set[str] = set()  # found to have failed, so that none of their wrappers acts
doubts: dict[str, str] = {}  # by fix: why a wrapper last stood back
hooked: dict[str, Any] = {}  # by name: the modules that the outcomes are about
outcomes: dict[Place, Outcome] = {}
unimportable: dict[str, str] = {}  # by module: the error, where someone has tried


def _of_fix(fix: Fix, settled: dict[str, Outcome]) -> Outcome:
    caveat = "which does not turn off a source patch"
    if fix.id in disabled:
        return Outcome(DISABLED, f"turned off by {settings.DISABLE}, {caveat}")
    outcome = _with_notes(fix, settled[fix.id])
    if fix.id not in observing:
        return outcome
    notes = [f"it only observes: {observing[fix.id]}, {caveat}"]
    if not fix.observable:
        notes.append("this fault cannot be observed without a collective or a synchronisation")
    if outcome.state in (FAILED, NOT_NEEDED):
        notes.append(f"it would be {outcome.state}, and sees nothing: {outcome.reason}")
    return Outcome(DISABLED, "; ".join(notes))


def _projects_of(fix: Fix) -> list[str]:
    is_one = len(fix.affected) == 1
    return [p for p in fix.affected if is_one or projects.folder(p)] or list(fix.affected)


def _of_wrappers(fix: Fix) -> Outcome:
    try:
        found = [of_project(fix, project) for project in _projects_of(fix)]
        return _foremost(found, FAILED, APPLIED, WAITING, NOT_NEEDED)
    except Exception as error:
        return Outcome(FAILED, f"looking at the installed code raised {describe(error)}")


def _with_notes(fix: Fix, outcome: Outcome) -> Outcome:
    notes = [outcome.reason]
    if outcome.state == APPLIED:
        notes += filter(None, [fix.limit, doubts.get(fix.id)])
        for project in _projects_of(fix):
            version = projects.version(project)
            if version is None:
                notes.append(f"the release of {project} is unknown")
            elif projects.is_untested(project, version):
                notes.append(f"untested on {project} {version}")
    return Outcome(outcome.state, "; ".join(notes))


def of_project(fix: Fix, project: str) -> Outcome:
    """The state of the part of `fix` that is in `project`."""
    version, releases = projects.version(project), fix.affected[project]
    if releases.start_after(version):
        reason = f"it was written for {project} {releases}, and leaves {version} alone"
        return Outcome(NOT_NEEDED, f"{reason}: {MAY_BE_THERE}")
    found = []
    for target in fix.targets_for(project):
        outcome = _of_target(target)
        if not (target.optional and outcome.state in (WAITING, NO_MODULE, NO_FUNCTION)):
            found.append(outcome)
    outcome = _foremost(found, FAILED, *MISSING, WAITING, APPLIED, NOT_NEEDED)
    if outcome.state not in MISSING:
        return outcome
    excuse = (may_lack if outcome.state == NO_MODULE else _out_of_range)(fix, project)
    return Outcome(NOT_NEEDED, excuse) if excuse else Outcome(FAILED, outcome.reason)


def _out_of_range(fix: Fix, project: str) -> str | None:
    """The excuse for having nothing to wrap, if the release gives one."""
    version, releases = projects.version(project), fix.affected[project]
    if version is None or releases.include(version):
        return None
    return f"it is for {project} {releases}, and this is {version}"


def may_lack(fix: Fix, project: str) -> str | None:
    """The excuse for not having the faulty feature at all, if the release gives one."""
    version = projects.version(project)
    if version is None:
        return f"{project} lacks its module, but does not state its release: {MAY_BE_THERE}"
    if projects.parsed(version) < projects.parsed(fix.affected[project].first):
        return f"{project} {version} does not have its module yet"
    return _out_of_range(fix, project)


def lacks_the_code(fix: Fix, project: str) -> bool:
    return not any(map(projects.has_module, fix.modules(project))) and bool(may_lack(fix, project))


def settle(chosen: Iterable[Fix]) -> dict[str, Outcome]:
    """What became of each one's wrappers. A fix is all or nothing, so failed ones stop acting."""
    found = {fix.id: _of_wrappers(fix) for fix in chosen if fix.id not in disabled}
    halted.difference_update(found)
    # Also where the release excuses a missing target, and the others are wrapped.
    halted.update(id_ for id_, outcome in found.items() if outcome.state in (FAILED, NOT_NEEDED))
    return found


def of_all() -> dict[str, Outcome]:
    settled = settle(fixes.values())
    return {fix.id: _of_fix(fix, settled) for fix in fixes.values()}


def failures(found: dict[str, Outcome]) -> dict[str, str]:
    """The reason of each that has failed, by id."""
    return {i: o.reason for i, o in found.items() if o.state == FAILED and i not in observing}


def enforce(chosen: Iterable[Fix]) -> None:
    report(failures(settle(chosen)), settings.is_strict())


def report(reasons: dict[str, str], strict: bool) -> None:
    texts = [f"{fix_id} is not in force: {reason}" for fix_id, reason in reasons.items()]
    if texts and strict:
        raise RuntimeError(
            f"mcore-fixes: {'. '.join(texts)}. To go on without it, unset {settings.STRICT} "
            f"or add {','.join(reasons)} to {settings.DISABLE}."
        )
    for text in texts:
        warn_once(text)


def find(module: ModuleType, place: Place) -> tuple[Any, str, Any]:
    """The module or class that holds `place`, the attribute's name, and its value or None.

    Reads `vars`: a deprecated module's `__getattr__` forwards to a function that is not its own.
    """
    class_name, _, attribute = place.name.rpartition(".")
    holder = vars(module).get(class_name) if class_name else module
    return holder, attribute, getattr(holder, "__dict__", {}).get(attribute)


def unbound(value: Any) -> Any:
    return value.__func__ if type(value) is staticmethod else value


def is_importing(module: ModuleType) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False) is True


def _of_target(target: Target) -> Outcome:
    found = [_of_place(place, target) for place in target.places]
    return _foremost(found, FAILED, APPLIED, NOT_NEEDED, WAITING, *MISSING)


def _of_place(place: Place, target: Target) -> Outcome:
    module, package = sys.modules.get(place.module), projects.PROJECTS[target.project].package
    error = unimportable.get(package) or unimportable.get(place.module)
    if error and projects.has_module(place.module):
        return Outcome(CHANGED, error)
    if module is None:
        was_tried = package in sys.modules or package in unimportable
        if was_tried and projects.folder(target.project) and not projects.has_module(place.module):
            return Outcome(NO_MODULE, f"there is no module {place.module}")
    elif hooked.get(place.module) is module:
        return _if_unchanged(outcomes[place], module, place, target)
    elif not is_importing(module):
        return Outcome(FAILED, f"{place.module} was loaded in a way that bypasses import hooks")
    return Outcome(WAITING, f"{place.module} is not imported yet")


def _if_unchanged(outcome: Outcome, module: Any, place: Place, target: Target) -> Outcome:
    """A verdict is about one function, and stands only while that function is in its place."""
    holder, _, value = find(module, place)
    if outcome.function is None or layers.holds(unbound(value), outcome.function, holder):
        return outcome
    if outcome.state == NOT_NEEDED and callable(unbound(value)):
        try:
            target.wrap(unbound(value))
        except NotNeeded:
            return outcome
    by = getattr(unbound(value), "__qualname__", type(value).__name__)
    return Outcome(FAILED, f"other code has since replaced {place} with {by}")


def _foremost(found: list[Outcome], *order: str) -> Outcome:
    """The state that comes first in `order`, with all the reasons for it."""
    if len(found) == 1:
        return found[0]
    state = min((outcome.state for outcome in found), key=order.index)
    reasons = dict.fromkeys(outcome.reason for outcome in found if outcome.state == state)
    return Outcome(state, "; ".join(reasons))
