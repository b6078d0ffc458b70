"""Working out each fix's state, and why. Nothing here changes anything, or runs a user's code.

A state is worked out on each request, because a trainer can replace a function at any time.
"""

from __future__ import annotations

import sys
from typing import Any, Iterable

from .. import projects
from ..fix import Fix, Location, Target
from . import registry, settings, unwrapping
from .log import describe
from .registry import (
    APPLIED,
    CHANGED,
    DISABLED,
    FAILED,
    NO_FUNCTION,
    NO_MODULE,
    NOT_NEEDED,
    WAITING,
    Attempt,
    Mode,
    Note,
    Record,
    State,
    Topic,
)

# Where the parts of a fix are in different states, the first of these is the state of the whole.
PRECEDENCE = (FAILED, APPLIED, WAITING, NOT_NEEDED, CHANGED, NO_FUNCTION, NO_MODULE)


def status() -> dict[str, dict[str, Any]]:
    """Each fix's `state`, `reason` and `hits` by id, in this process at this moment.

    The state is "waiting", "applied", "not needed", "disabled" or "failed". Asking changes
    nothing, so one rank may ask alone.
    """
    return {fix_id: as_dict(fix_id, state) for fix_id, state in all_states().items()}


def as_dict(fix_id: str, state: State) -> dict[str, Any]:
    return {"state": state.name, "reason": state.reason, "hits": registry.records[fix_id].hits}


def all_states() -> dict[str, State]:
    return {fix_id: state_of(record) for fix_id, record in registry.records.items()}


def state_of(record: Record) -> State:
    if record.mode is Mode.DISABLE:
        return State.because(DISABLED, f"Off, because {settings.DISABLE} names it.")
    state = record.stopped_by or state_of_wrappers(record.fix)
    if state.name == FAILED and record.is_decided and not record.stopped_by:
        text = "The fix was already at work, so its remaining wrappers go on acting."
        state = State(FAILED, (*state.notes, Note(Topic.CAUSE, text)))
    if record.only_observes:
        state = State(DISABLED, tuple(_notes_of_observer(record, state)))
    return State(state.name, (*state.notes, *record.notes))


def _notes_of_observer(record: Record, state_if_on: State) -> list[Note]:
    texts = [f"Off: it only observes, because {settings.OBSERVE} names it."]
    if not record.fix.observable:
        texts.append("This bug cannot be observed without a collective or a device sync.")
    if state_if_on.name == FAILED:
        texts.append(f"It has failed, and sees nothing. {state_if_on.reason}")
    elif state_if_on.name == NOT_NEEDED:
        texts.append(state_if_on.reason)
    return [Note(Topic.CAUSE, text) for text in texts]


def state_of_wrappers(fix: Fix) -> State:
    """The state that the fix has if it is on. This never raises."""
    try:
        state = _foremost(_state_in_project(fix, project) for project in _projects_to_cure(fix))
        if state.name == APPLIED:
            return State(APPLIED, (*state.notes, *_caveats(fix)))
        return state
    except Exception as error:
        return State.because(FAILED, f"Looking at the installed code raised {describe(error)}.")


def _projects_to_cure(fix: Fix) -> list[str]:
    """The installed ones. If there is none yet, any of them may still come onto the path."""
    installed = [project for project in fix.affected if projects.folder(project)]
    return installed or list(fix.affected)


def _caveats(fix: Fix) -> list[Note]:
    notes = [Note(Topic.LIMIT, fix.limit)] if fix.limit else []
    for project in _projects_to_cure(fix):
        version, affected = projects.version(project), fix.affected[project]
        if version is None:
            notes.append(Note(Topic.UNTESTED, f"The release of {project} is unknown."))
        elif projects.is_untested(project, version):
            notes.append(Note(Topic.UNTESTED, f"The fix is untested on {project} {version}."))
        elif affected.include_installed(project) and not affected.include(version):
            text = f"This is a source build of {project} {version}, which may still have the bug."
            notes.append(Note(Topic.UNTESTED, text))
    for needed in fix.needs:
        if registry.records[needed].mode is not Mode.ON:
            notes.append(Note(Topic.LIMIT, f"It needs {needed}, which is off."))
    return notes


def release_needs(fix: Fix, target: Target) -> bool:
    """Whether to wrap the target. A function of torch that a fix relies on goes by the fix."""
    if fix.lacks_its_other_project():
        return False
    concerned = [target.project] if target.project in fix.affected else _projects_to_cure(fix)
    return any(fix.affected[project].include_installed(project) for project in concerned)


def _state_in_project(fix: Fix, project: str) -> State:
    if not fix.affected[project].include_installed(project):
        return _state_outside_range(fix, project)
    if fix.lacks_its_other_project():
        return State.because(NOT_NEEDED, f"The bug needs {fix.only_with}, which is not installed.")
    found, targets = [], list(fix.targets_for(project))
    has_required = not all(target.optional for target in targets)
    for target in targets:
        state = _foremost(_state_of_location(location) for location in target.locations)
        if target.optional and has_required and state.name in (WAITING, NO_FUNCTION, NO_MODULE):
            continue
        if state.name in (CHANGED, NO_FUNCTION, NO_MODULE):
            explained = explain_missing_code(fix, project, is_module=state.name == NO_MODULE)
            if explained:
                return explained
            state = State(FAILED, state.notes)
        found.append(state)
    if any(state.name == WAITING for state in found):  # it is applied only once all of it is
        found = [state for state in found if state.name != APPLIED]
    return _foremost(found)


def _state_outside_range(fix: Fix, project: str) -> State:
    version, affected = str(projects.version(project)), fix.affected[project]
    is_unmeasured = affected.start_after(version) and projects.predates_measurements(
        project, version
    )
    if is_unmeasured and any(map(projects.has_module, fix.modules(project))):
        text = (
            f"The fix was written for {project} {affected}, and leaves {version} alone. "
            "The bug may be there."
        )
        return State.because(NOT_NEEDED, text, Topic.UNMEASURED)
    text = f"{project} {version} does not have this bug. It affects {affected}."
    return State.because(NOT_NEEDED, text)


def explain_missing_code(fix: Fix, project: str, is_module: bool = True) -> State | None:
    """The fix's state, if the release explains why a module or a function is not there."""
    version, affected = projects.version(project), fix.affected[project]
    if version is None:
        if not is_module:
            return None
        text = f"{project} lacks the module, but does not state its release. The bug may be there."
        return State.because(NOT_NEEDED, text, Topic.UNMEASURED)
    if not affected.include(version):
        text = f"The bug is in {project} {affected}, and {version} no longer has that code."
        if affected.start_after(version):
            text = f"The bug is in {project} {affected}, and {version} does not have that code yet."
        return State.because(NOT_NEEDED, text)
    if is_module and projects.parse(version) < projects.parse(affected.first):  # a pre-release
        return State.because(NOT_NEEDED, f"{project} {version} does not have the module yet.")
    return None


def _state_of_location(location: Location) -> State:
    project = projects.owner(location.module)
    package = projects.PROJECTS[project].package
    error = registry.import_errors.get(package) or registry.import_errors.get(location.module)
    if error and projects.has_module(location.module):
        return State.because(CHANGED, error)

    module, attempt = sys.modules.get(location.module), registry.attempts.get(location)
    if module is None:
        was_tried = package in sys.modules or package in registry.import_errors
        if was_tried and projects.folder(project) and not projects.has_module(location.module):
            return State.because(NO_MODULE, f"There is no module {location.module}.")
    elif attempt and attempt.module is module:
        return _state_unless_replaced(attempt, location)
    elif not unwrapping.is_importing(module):
        return State.because(FAILED, f"{location.module} was loaded past the import hooks.")
    return State.because(WAITING, f"{location.module} is not imported yet.")


def _state_unless_replaced(attempt: Attempt, location: Location) -> State:
    """An attempt was about one function, and counts only while that function is in its place."""
    slot = unwrapping.find_slot(attempt.module, location)
    if attempt.function is None or unwrapping.contains(
        slot.function, attempt.function, slot.holder
    ):
        return attempt.state
    replacement = getattr(slot.function, "__qualname__", type(slot.function).__name__)
    return State.because(FAILED, f"Other code has since replaced {location} with {replacement}.")


def _foremost(states: Iterable[State]) -> State:
    """The state that comes first in PRECEDENCE, with the notes of all parts that are in it."""
    states = list(states)
    name = min((state.name for state in states), key=PRECEDENCE.index)
    notes = (note for state in states if state.name == name for note in state.notes)
    return State(name, tuple(dict.fromkeys(notes)))
