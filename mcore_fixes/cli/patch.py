"""`mcore-fixes patch`. Nothing here imports torch."""

from __future__ import annotations

import json
from argparse import Namespace

from .. import bundle, projects
from ..bundle import PatchError, export, patching
from ..engine import registry
from .output import complain, say


def run_list(arguments: Namespace) -> int:
    if arguments.target is None and not any(map(bundle.series, projects.installed())):
        return _list_bundle(arguments)
    trees = patching.trees(arguments.target)
    with patching.lock(trees, to_change=False):
        entries = _survey(arguments, trees)
    if arguments.json:
        say(json.dumps({"results": [_as_json(entry) for entry in entries]}, indent=2))
    else:
        for entry in entries:
            _show(entry, entry.state)
    return 0


def _list_bundle(arguments: Namespace) -> int:
    if arguments.json:
        say(json.dumps({"results": []}))
        return 0
    say("Nothing to patch is installed. The bundle has:")
    for fix in arguments.fixes or registry.fixes().values():
        for project in fix.affected:
            releases = ", ".join(bundle.releases_with_patch(fix, project)) or "(plugin only)"
            say(f"{fix.id:<30}{project} {releases}")
    return 0


def run_change(arguments: Namespace) -> int:
    if not arguments.reverse:
        needed = [registry.fixes()[each] for fix in arguments.fixes for each in fix.patch_needs]
        arguments.fixes = [*arguments.fixes, *needed]
    trees = patching.trees(arguments.target)
    with patching.lock(trees, to_change=not arguments.dry_run):
        entries = _survey(arguments, trees)
        taken = [entry for entry in entries if _is_taken(entry, arguments)]
        changed = patching.change(taken, arguments.reverse, arguments.dry_run)
    done = "reverted" if arguments.reverse else "applied"
    if arguments.dry_run:
        done = "would apply"
    for entry in entries:
        if entry.state == patching.APPLIED and entry not in changed:
            _show(entry, "already applied")
        elif entry in taken or entry.state == patching.NOT_NEEDED:
            _show(entry, done if entry in changed else entry.state)
        else:
            _show(entry, "skipped")
    if changed and not arguments.dry_run:
        _warn_of_missing_patches(arguments)
    return 0


def _warn_of_missing_patches(arguments: Namespace) -> None:
    fixes = registry.fixes()
    concerned = [f for f in fixes.values() if f.patch_needs]
    concerned += [fixes[each] for fix in concerned for each in fix.patch_needs]
    entries = patching.survey(concerned, patching.trees(arguments.target))
    missing = [entry.fix.id for entry in entries if entry.state == patching.NOT_APPLIED]
    for entry in entries:
        for needed in entry.fix.patch_needs:
            if entry.state == patching.APPLIED and needed in missing:
                complain(
                    f"the patch of {entry.fix.id} is incomplete without that of {needed}. Apply "
                    "that too, or leave it to the plugin."
                )


def _is_taken(entry: patching.Entry, arguments: Namespace) -> bool:
    if entry.fix in arguments.skip:
        return False
    is_in_the_tree = entry.state in (patching.APPLIED, patching.OUTDATED)
    return is_in_the_tree or not entry.fix.opt_in or entry.fix in arguments.fixes


def run_export(arguments: Namespace) -> int:
    for path in export.export(arguments.fix, arguments.release, arguments.target, arguments.output):
        say(path)
    return 0


def _survey(arguments: Namespace, trees: list[patching.Tree]) -> list[patching.Entry]:
    fixes = [
        fix for fix in registry.fixes().values() if fix in arguments.fixes or not arguments.fixes
    ]
    entries = patching.survey(fixes, trees)
    for fix in arguments.fixes:
        if all(entry.fix is not fix for entry in entries):
            owners = " or ".join(fix.affected)
            if any(map(bundle.series, fix.affected)) and not fix.is_plugin_only:
                raise PatchError(f"{fix.id} is for {owners}, which is not there. Check --target.")
            raise PatchError(f"{fix.id} has no patch for {owners}. Use the plugin for it.")
    return entries


def _as_json(entry: patching.Entry) -> dict[str, object]:
    return {
        "id": entry.fix.id,
        "project": entry.tree.project,
        "version": entry.tree.version,
        "state": entry.state,
        "opt_in": bool(entry.fix.opt_in),
        "patch": entry.patch.path.name if entry.patch else None,
        "detail": entry.detail,
    }


def _show(entry: patching.Entry, state: str) -> None:
    detail = entry.detail or (entry.patch.path.name if entry.patch else "")
    stays_out = entry.state == patching.NOT_APPLIED and state in (patching.NOT_APPLIED, "skipped")
    if entry.fix.opt_in and stays_out:
        detail += " (opt-in: name it to apply it)"
    say(f"{entry.fix.id:<30}{entry.tree.project} {entry.tree.version:<9}{state:<17}{detail}")
