"""`mcore-fixes status`."""

from __future__ import annotations

import importlib
import io
import json
import logging
import warnings
from argparse import Namespace
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from enum import Enum
from typing import Iterator, Sequence

from .. import projects
from ..bundle import PatchError, patching
from ..engine import hooks, registry, states
from ..engine.log import describe
from ..engine.registry import APPLIED, DISABLED, FAILED, NOT_NEEDED, Mode, Note, State, Topic
from ..fix import Fix
from ..version import __version__
from . import require
from .output import complain, say, say_beside

ID_COLUMN = 32


class Group(Enum):
    """The groups of the output, in its order: each one's name in the summary, and its heading."""

    FAILED = "failed", "Failed, and not in force"
    UNMEASURED = "left alone", "Left alone, though this release may have the bug"
    OFF = "off", "Off"
    WAITING = "waiting", "Waiting for a module"
    ACTIVE = "active", "Active, for a bug that this release has"
    PATCHED = "patched", "Patched in the source"
    NOT_NEEDED = "not needed", "Not needed, as nothing that is installed has the bug"

    def __init__(self, label: str, heading: str) -> None:
        self.label = label
        self.heading = heading


ALWAYS_COUNTED = (Group.FAILED, Group.OFF, Group.ACTIVE, Group.NOT_NEEDED)


def run(arguments: Namespace) -> int:
    versions = projects.installed()
    with _quietly():
        _import_targets()
    found = _find_states(versions)
    untested = [p for p, each in versions.items() if not each or projects.is_untested(p, each)]
    if arguments.json:
        fixes = {fix_id: states.as_dict(fix_id, state) for fix_id, state in found.items()}
        about = {"version": __version__, "versions": versions, "untested": untested}
        say(json.dumps({**about, "fixes": fixes}, indent=2))
    else:
        _print(found, versions, untested)

    failed = {i: state.reason for i, state in found.items() if state.name == FAILED}
    problems = [
        # The table has the reason already.
        f"{_name_all(ids, 'has', 'have')} failed.{f' {reason}' if arguments.json else ''}"
        for reason, ids in _group_by_text(failed).items()
    ]
    problems += _unmet_requirements(arguments.require, found)
    for problem in problems:
        complain(problem)
    return 1 if problems else 0


def _find_states(versions: dict[str, str | None]) -> dict[str, State]:
    found = states.all_states()
    patched = _find_patched_fixes()
    for fix in registry.fixes().values():
        state = found[fix.id]
        if state.name != DISABLED and versions.keys().isdisjoint(fix.affected):
            state = State.because(NOT_NEEDED, f"{' or '.join(fix.affected)} is not installed.")
        if fix.id in patched:
            text = "The source has its patch."
            if state.name == DISABLED:
                text = f"The source has its patch, until `mcore-fixes patch revert {fix.id}`."
            state = State(state.name, (*state.notes, Note(Topic.PATCHED, text)))
        found[fix.id] = state
    return found


def _print(found: dict[str, State], versions: dict[str, str | None], untested: list[str]) -> None:
    groups: dict[Group, list[str]] = {group: [] for group in Group}
    for fix_id, state in found.items():
        groups[_group_of(state)].append(fix_id)
    installed = projects.describe_versions(versions) or "nothing that it has fixes for"
    say(f"mcore-fixes {__version__} on {installed}")
    counts = [f"{len(ids)} {g.label}" for g, ids in groups.items() if ids or g in ALWAYS_COUNTED]
    say(", ".join(counts))
    for project in untested:
        say(f"This release of {project} is untested. Run `mcore-fixes verify`.")

    for group, fix_ids in groups.items():
        if not fix_ids:
            continue
        say(f"\n{group.heading} ({len(fix_ids)}):")
        if group in (Group.NOT_NEEDED, Group.PATCHED):
            say_beside("", ", ".join(fix_ids), indent=2)
            continue
        texts = {
            fix_id: " ".join(
                dict.fromkeys(n.text for n in found[fix_id].notes if n.topic is not Topic.WRAPS)
            )
            for fix_id in fix_ids
        }
        if group is Group.FAILED:  # one import error can fail them all
            texts = {", ".join(ids): text for text, ids in _group_by_text(texts).items()}
        for label, text in texts.items():
            if "," in label:
                say_beside("", label, indent=2)
            say_beside("" if "," in label else f"  {label}", text, ID_COLUMN)


def _group_by_text(texts: dict[str, str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for fix_id, text in texts.items():
        grouped.setdefault(text, []).append(fix_id)
    return grouped


def _name_all(fix_ids: list[str], singular: str, plural: str) -> str:
    return f"{', '.join(fix_ids)} {singular if len(fix_ids) == 1 else plural}"


def _group_of(state: State) -> Group:
    if state.name == FAILED:
        return Group.FAILED
    if state.name == DISABLED:
        return Group.OFF
    if state.texts_about(Topic.PATCHED):
        return Group.PATCHED
    if state.name == NOT_NEEDED:
        return Group.UNMEASURED if state.texts_about(Topic.UNMEASURED) else Group.NOT_NEEDED
    return Group.ACTIVE if state.name == APPLIED else Group.WAITING


def _unmet_requirements(names: Sequence[str], found: dict[str, State]) -> list[str]:
    problems = require.problems_with_variables(names)
    for project in require.required_projects(names):
        error = registry.import_errors.get(projects.PROJECTS[project].package)
        if not projects.folder(project):
            problems.append(f"{project} is required, but it is not installed.")
        elif error:
            problems.append(f"{project} is required, but it does not import.")
    needed = [fix for fix in require.fixes_of_projects(names) if not require.is_spared(fix)]
    unmet = {
        fix.id: f"{found[fix.id].name}. {found[fix.id].reason}"
        for fix in [*require.named_fixes(names), *needed]
        if found[fix.id].name != FAILED and not _is_met(fix, found[fix.id])
    }
    return problems + [
        f"{_name_all(ids, 'is required, but it is', 'are required, but they are')} {text}"
        for text, ids in _group_by_text(unmet).items()
    ]


def _is_met(fix: Fix, state: State) -> bool:
    if not any(map(projects.folder, fix.affected)):
        return False
    is_patched = bool(state.texts_about(Topic.PATCHED))
    return is_patched or _group_of(state) in (Group.ACTIVE, Group.NOT_NEEDED)


@contextmanager
def _quietly() -> Iterator[None]:
    """The frameworks print, warn and log as they load."""
    with ExitStack() as stack:
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield


def _import_targets() -> None:
    """Import each installed module that a fix is for, so that no fix is left waiting."""
    fixes = [record.fix for record in registry.records.values() if record.mode is not Mode.DISABLE]
    modules = [
        place.module for fix in fixes for target in fix.targets for place in target.locations
    ]
    for module in dict.fromkeys(modules):
        package = projects.PROJECTS[projects.owner(module)].package
        for name in (package, module):
            # A second try at the package would only meet the remains of the first.
            if projects.has_module(name) and package not in registry.import_errors:
                try:
                    importlib.import_module(name)
                except Exception as error:
                    registry.import_errors[name] = f"Importing {name} raised {describe(error)}."
    hooks.catch_up()


def _find_patched_fixes() -> set[str]:
    """The fixes whose source patch is in the installed files. Without git we cannot tell."""
    try:
        entries = patching.survey(list(registry.fixes().values()), patching.trees(None))
    except PatchError:
        return set()
    return {e.fix.id for e in entries if e.state in (patching.APPLIED, patching.OUTDATED)}
