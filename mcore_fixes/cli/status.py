"""`mcore-fixes status`."""

from __future__ import annotations

import importlib
import json
import os
import shutil
import sys
from argparse import Namespace
from contextlib import redirect_stdout, suppress

from .. import __version__, patching, projects, settings, states
from ..bundle import PatchError
from ..fix import Fix
from ..verify.launch import describe


def run(arguments: Namespace) -> int:
    os.environ.pop(settings.STRICT, None)  # report every failed fix, not only the first
    versions = projects.installed()
    with redirect_stdout(sys.stderr):  # the frameworks print as they load
        errors = _import_targets()
    patched = _patched()
    fixes = {}
    for fix in states.fixes.values():
        state, reason, _ = _settled(fix, errors)
        if fix.id in patched:
            reason += "; the source has its patch"
        fixes[fix.id] = {"state": state, "reason": reason}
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
        print(json.dumps(report, indent=2))
    else:
        print(f"mcore-fixes {__version__}")
        for project, version in versions.items():
            remark = " (untested: run `mcore-fixes verify`)" if project in untested else ""
            print(f"{project} {version or 'of unknown version'}{remark}")
        print()
        for fix_id, found in fixes.items():
            print(f"{fix_id:<25}{found['state']:<12}{found['reason']}")
    return int(any(found["state"] == states.FAILED for found in fixes.values()))


def _import_targets() -> dict[str, str]:
    """Import each installed module that an enabled fix is for. Returns the errors by module."""
    enabled = [fix for fix in states.fixes.values() if fix.id not in states.disabled]
    wanted = [m for fix in enabled for project in fix.affected for m in fix.modules(project)]
    errors: dict[str, str] = {}
    for module in filter(projects.has_module, dict.fromkeys(wanted)):
        package = projects.PROJECTS[projects.owner(module)].package
        for name in (package, module):
            if package in errors:  # a second try would only meet the remains of the first
                errors[name] = errors[package]
                continue
            try:
                importlib.import_module(name)
            except Exception as error:
                errors[name] = f"importing {name} raised {describe(error)}"
    return errors


def _settled(fix: Fix, errors: dict[str, str]) -> states.Outcome:
    """The fix's state, now that no module is left to wait for."""
    outcome = states.of_fix(fix)
    installed = [project for project in fix.affected if projects.folder(project)]
    if outcome.state == states.DISABLED:
        return outcome
    if not installed:
        return states.Outcome(states.NOT_NEEDED, f"{' or '.join(fix.affected)} is not installed")
    for project in installed:
        broken = [errors[module] for module in fix.modules(project) if module in errors]
        stuck = broken or states.of_project(fix, project).state == states.WAITING
        if stuck and not states.out_of_range(fix, project):
            return states.Outcome(states.FAILED, broken[0] if broken else outcome.reason)
    if outcome.state == states.WAITING:
        return next(filter(None, (states.out_of_range(fix, project) for project in installed)))
    return outcome


def _patched() -> set[str]:
    """The fixes whose source patch is in the installed files. Only git can tell."""
    with suppress(PatchError):
        if shutil.which("git"):
            entries = patching.survey(list(states.fixes.values()), patching.trees(None))
            return {entry.fix.id for entry in entries if entry.state == patching.APPLIED}
    return set()
