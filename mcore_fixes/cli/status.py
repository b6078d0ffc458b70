"""`mcore-fixes status`."""

from __future__ import annotations

import importlib
import io
import json
import logging
import os
import shutil
import sys
import textwrap
import warnings
from argparse import Namespace
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, Iterator

from .. import __version__, projects
from ..bundle import PatchError, patching
from ..engine import hooks, settings, states
from ..engine.log import describe
from .output import say

IS_PATCHED = "the source has its patch"


def run(arguments: Namespace) -> int:
    os.environ.pop(settings.STRICT, None)  # report every failed fix, not only the first
    versions = projects.installed()
    with _quietly():
        _import_targets()
    fixes, patched = hooks.status(), _patched()
    for fix in states.fixes.values():
        found = fixes[fix.id]
        if found["state"] != states.DISABLED and not fix.affected.keys() & versions.keys():
            absent = f"{' or '.join(fix.affected)} is not installed"
            found.update(state=states.NOT_NEEDED, reason=absent)
        if fix.id in patched:
            found["reason"] += f"; {IS_PATCHED}"
            if found["state"] == states.DISABLED:
                found["reason"] += f", until `mcore-fixes patch revert {fix.id}`"
    untested = [
        p for p, version in versions.items() if not version or projects.is_untested(p, version)
    ]

    if arguments.json:
        report = {
            "version": __version__,
            "versions": versions,
            "untested": untested,
            "fixes": fixes,
        }
        say(json.dumps(report, indent=2))
    else:
        say(f"mcore-fixes {__version__}")
        for project, version in versions.items():
            remark = " (untested: run `mcore-fixes verify`)" if project in untested else ""
            say(f"{project} {version or 'of unknown version'}{remark}")
        say()
        for fix_id, found in fixes.items():
            say(f"{fix_id:<30}{found['state']:<12}{_in_brief(found['reason'])}".rstrip())
    problems = [
        f"{i} has failed: {f['reason']}" for i, f in fixes.items() if f["state"] == states.FAILED
    ]
    for name in arguments.require:
        why = _unmet(name, fixes.get(name), versions, patched)
        problems += [f"{name} is required, but {why}"] if why else []
    for problem in problems:
        print(f"mcore-fixes: {problem}", file=sys.stderr)
    return int(bool(problems))


def _in_brief(reason: str) -> str:
    """What fits the line, without the names of the wrapped functions. The JSON has it all."""
    notes = [note for note in reason.split("; ") if not note.startswith("wraps ")]
    if notes and notes[-1].startswith(IS_PATCHED):  # which counts for more than all the rest
        return notes[-1]
    width = max(shutil.get_terminal_size().columns, 100) - 42
    return textwrap.shorten("; ".join(notes), width, placeholder=" ...")


def _unmet(name: str, found: Any, versions: dict[str, Any], patched: set[str]) -> str | None:
    if found is None:  # a project
        return (
            states.unimportable.get(projects.PROJECTS[name].package)
            if name in versions
            else "it is not installed"
        )
    is_here = states.fixes[name].affected.keys() & versions.keys()
    is_spared = found["state"] == states.NOT_NEEDED and states.MAY_BE_THERE not in found["reason"]
    if is_here and (found["state"] == states.APPLIED or is_spared or name in patched):
        return None
    return f"it is {found['state']}: {found['reason']}"


@contextmanager
def _quietly() -> Iterator[None]:
    """The frameworks print, warn and log as they load."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(
            io.StringIO()
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _import_targets() -> None:
    """Import each installed module that an enabled fix is for, so that none is left waiting."""
    enabled = [fix for fix in states.fixes.values() if fix.id not in states.disabled]
    wanted = [place.module for fix in enabled for target in fix.targets for place in target.places]
    for module in dict.fromkeys(wanted):
        project = projects.owner(module)
        package = projects.PROJECTS[project].package
        for name in (package, module):
            # A second try at the package would only meet the remains of the first.
            if projects.has_module(name) and package not in states.unimportable:
                try:
                    importlib.import_module(name)
                except Exception as error:
                    states.unimportable[name] = f"importing {name} raised {describe(error)}"


def _patched() -> set[str]:
    """The fixes whose source patch is in the installed files. Only git can tell."""
    with suppress(PatchError):
        entries = patching.survey(list(states.fixes.values()), patching.trees(None))
        return {
            entry.fix.id
            for entry in entries
            if entry.state in (patching.APPLIED, patching.OUTDATED)
        }
    return set()
