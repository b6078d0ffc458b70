"""`mcore-fixes patch`. Nothing here imports torch."""

from __future__ import annotations

from argparse import Namespace

from .. import bundle, export, patching, projects, states
from ..bundle import PatchError
from .output import say


def list_(arguments: Namespace) -> int:
    if arguments.target is None and not any(map(bundle.series, projects.installed())):
        say("Nothing to patch is installed. The bundle has:")
        for fix in arguments.fixes or states.fixes.values():
            for project in fix.affected:
                releases = ", ".join(bundle.releases_with_patch(fix, project)) or "(plugin only)"
                say(f"{fix.id:<25}{project} {releases}")
        return 0
    trees = patching.trees(arguments.target)
    with patching.opened(trees, to_change=False):
        entries = _survey(arguments, trees)
    for entry in entries:
        _show(entry, entry.state)
    return 0


def change(arguments: Namespace) -> int:
    trees = patching.trees(arguments.target)
    with patching.opened(trees, to_change=not arguments.dry_run):
        entries = _survey(arguments, trees)
        changed = patching.change(entries, arguments.reverse, arguments.dry_run)
    done = "reverted" if arguments.reverse else "would apply" if arguments.dry_run else "applied"
    for entry in entries:
        unchanged = "already applied" if entry.state == patching.APPLIED else entry.state
        _show(entry, done if entry in changed else unchanged)
    return 0


def export_(arguments: Namespace) -> int:
    for path in export.export(arguments.fix, arguments.release, arguments.output):
        say(path)
    return 0


def _survey(arguments: Namespace, trees: list[patching.Tree]) -> list[patching.Entry]:
    named = {fix.id for fix in arguments.fixes}
    fixes = [fix for fix in states.fixes.values() if fix.id in named or not named]
    entries = patching.survey(fixes, trees)
    for fix in arguments.fixes:
        if all(entry.fix is not fix for entry in entries):
            owners = " or ".join(fix.affected)
            if any(map(bundle.series, fix.affected)):
                raise PatchError(f"{fix.id} is for {owners}, which is not there. Check --target.")
            raise PatchError(f"{fix.id} has no patch: in {owners} it is the plugin's alone.")
    return entries


def _show(entry: patching.Entry, state: str) -> None:
    detail = entry.detail or (entry.patch.path.name if entry.patch else "")
    say(f"{entry.fix.id:<25}{entry.tree.project} {entry.tree.version:<9}{state:<17}{detail}")
