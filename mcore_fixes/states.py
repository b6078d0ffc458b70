"""What became of each fix, and why. Worked out on each request, since other code may interfere."""

from __future__ import annotations

import sys
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from . import projects, settings
from .fix import Fix, Function, Place, Target

WAITING = "waiting"
APPLIED = "applied"
NOT_NEEDED = "not needed"
DISABLED = "disabled"
FAILED = "failed"
MISSING = "missing"  # of a place only; for its fix, that means failed or not needed


class Outcome(NamedTuple):
    state: str
    reason: str
    wrapper: Function | None = None


# Written by `hooks`.
fixes: dict[str, Fix] = {}
disabled: set[str] = set()
outcomes: dict[Place, Outcome] = {}


def status() -> dict[str, dict[str, str]]:
    """Each fix's `state` and `reason` by id, in this process at this moment.

    The state is "waiting", "applied", "not needed", "disabled" or "failed".
    """
    found = {fix.id: of_fix(fix) for fix in fixes.values()}
    return {id_: {"state": o.state, "reason": o.reason} for id_, o in found.items()}


def of_fix(fix: Fix) -> Outcome:
    if fix.id in disabled:
        return Outcome(DISABLED, f"turned off by {settings.DISABLE}")
    here = [project for project in fix.affected if projects.folder(project)] or fix.affected
    outcome = _foremost([of_project(fix, p) for p in here], FAILED, APPLIED, WAITING, NOT_NEEDED)
    notes = [outcome.reason]
    if outcome.state == APPLIED:
        if fix.limit:
            notes.append(fix.limit)
        for project in here:
            version = projects.version(project)
            if version and projects.is_untested(project, version):
                notes.append(f"untested on {project} {version}")
    return Outcome(outcome.state, "; ".join(notes))


def of_project(fix: Fix, project: str) -> Outcome:
    """The state of the part of `fix` that is in `project`."""
    found = []
    if fix.affected[project].start_after(projects.version(project)):
        found.append(Outcome(MISSING, "the release is too old"))
    for target in fix.targets:
        if target.project == project:
            outcome = _of_target(target)
            if not (target.optional and outcome.state in (WAITING, MISSING)):
                found.append(outcome)
    outcome = _foremost(found, MISSING, FAILED, WAITING, APPLIED, NOT_NEEDED)
    if outcome.state != MISSING:
        return outcome
    return out_of_range(fix, project) or Outcome(FAILED, outcome.reason)


def out_of_range(fix: Fix, project: str) -> Outcome | None:
    """The excuse for having nothing to wrap, if the release gives one."""
    version, releases = projects.version(project), fix.affected[project]
    if version is None or releases.include(version):
        return None
    return Outcome(NOT_NEEDED, f"it is for {project} {releases}, and this is {version}")


def find(module: ModuleType, place: Place) -> tuple[Any, str, Any]:
    """The module or class that holds `place`, the attribute's name, and its value or None.

    Reads `vars`: a deprecated module's `__getattr__` forwards to a function that is not its own.
    """
    class_name, _, attribute = place.name.rpartition(".")
    holder = vars(module).get(class_name) if class_name else module
    return holder, attribute, getattr(holder, "__dict__", {}).get(attribute)


def unbound(value: Any) -> Any:
    return value.__func__ if isinstance(value, staticmethod) else value


def is_importing(module: ModuleType) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


def layers(function: Any) -> list[Any]:
    """`function`, and each function below it that it is seen to hand its calls to.

    `__wrapped__` alone is no evidence: `functools.wraps` also sets it on outright replacements.
    """
    found = [function]
    while hasattr(function, "__wrapped__") and len(found) < 100:
        inner = function.__wrapped__
        if type(function) is FunctionType and not _refers_to(function, inner):
            break
        found.append(inner)
        function = inner
    return found


def _refers_to(function: Function, other: Any) -> bool:
    held = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            held.append(cell.cell_contents)
    return any(value is other for value in held)


def _of_target(target: Target) -> Outcome:
    found = [_of_place(place, target.project) for place in target.places]
    return _foremost(found, FAILED, APPLIED, NOT_NEEDED, WAITING, MISSING)


def _of_place(place: Place, project: str) -> Outcome:
    module = sys.modules.get(place.module)
    if module is None:
        loaded = projects.PROJECTS[project].package in sys.modules
        if loaded and not projects.has_module(place.module) and projects.version(project):
            return Outcome(MISSING, f"there is no module {place.module}")
    elif place in outcomes:
        outcome = outcomes[place]
        current = unbound(find(module, place)[2])
        if outcome.state != APPLIED or any(f is outcome.wrapper for f in layers(current)):
            return outcome
        return Outcome(FAILED, f"other code has since replaced {place} with {current!r}")
    elif not is_importing(module):
        return Outcome(FAILED, f"{place.module} was loaded in a way that bypasses import hooks")
    return Outcome(WAITING, f"{place.module} is not imported yet")


def _foremost(found: list[Outcome], *order: str) -> Outcome:
    """The state that comes first in `order`, with all the reasons for it."""
    state = min((outcome.state for outcome in found), key=order.index)
    reasons = dict.fromkeys(outcome.reason for outcome in found if outcome.state == state)
    return Outcome(state, "; ".join(reasons))
