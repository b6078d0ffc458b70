"""`mcore-fixes status`."""

from __future__ import annotations

import importlib
import json
import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout, suppress

from .. import __version__, projects
from ..bundle import PatchError, patching
from ..engine import hooks, settings, states
from ..engine.log import describe
from .output import say


def run(arguments: Namespace) -> int:
    os.environ.pop(settings.STRICT, None)  # report every failed fix, not only the first
    versions = projects.installed()
    with redirect_stdout(sys.stderr):  # the frameworks print as they load
        _import_targets()
    fixes, patched = hooks.status(), _patched()
    for fix in states.fixes.values():
        found = fixes[fix.id]
        if found["state"] != states.DISABLED and not fix.affected.keys() & versions.keys():
            absent = f"{' or '.join(fix.affected)} is not installed"
            found.update(state=states.NOT_NEEDED, reason=absent)
        if fix.id in patched:
            found["reason"] += "; the source has its patch"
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
            say(f"{fix_id:<30}{found['state']:<12}{found['reason']}")
    return int(any(found["state"] == states.FAILED for found in fixes.values()))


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
