"""Applying and reverting patches in a source tree: all of them, or none."""

from __future__ import annotations

import os
import shutil
import stat
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from .. import bundle, projects
from ..fix import Fix
from . import Patch, PatchError, manifest, replacing, stack
from .manifest import Manifest

APPLIED = "applied"
OUTDATED = "outdated"  # as one of our earlier releases applied it
NOT_APPLIED = "not applied"
CONFLICT = "conflict"
NOT_NEEDED = "not needed"
NO_PATCH = "no patch"


@dataclass(frozen=True)
class Tree:
    """A project's source, as it is when first looked at."""

    project: str
    root: Path  # the folder that holds the top package, to which a patch's paths are relative
    version: str

    @property
    def folder(self) -> Path:
        return self.root.joinpath(*projects.PROJECTS[self.project].package.split("."))

    @property
    def release(self) -> str:
        return bundle.release_of(self.version)

    @property
    def previous_release(self) -> str:
        """A checkout of main has the next release's number long before it has that one's fixes."""
        major, minor = projects.minor(self.version)
        return f"{major}.{max(minor - 1, 0)}"

    @cached_property
    def manifest(self) -> Manifest | None:
        return manifest.read(self.folder)

    @cached_property
    def patches(self) -> list[Patch]:
        """The patches that may be in it or may fit it, in the order of the series."""
        applied = self.manifest.patches if self.manifest else []
        known = [*bundle.read_old_patches(self.project), *applied, *bundle.series(self.project)]
        every = list({patch.text: patch for patch in known}.values())  # the latest of equal ones
        every.sort(key=lambda patch: not patch.applied_by)
        own = [patch for patch in every if self.release in patch.releases]
        covered = {patch.fix_id for patch in own}
        earlier = [
            p for p in every if self.previous_release in p.releases and p.fix_id not in covered
        ]
        return sorted(own + earlier, key=lambda patch: patch.number)

    @cached_property
    def files(self) -> stack.Files:
        return read(self.root, self.patches)

    @cached_property
    def peeled(self) -> stack.Peeled:
        if self.manifest and self.manifest.describes(self.files):
            applied = {patch.text for patch in self.manifest.patches}
            present = [patch for patch in self.patches if patch.text in applied]
            # A patch that was added by hand can be in a file that the manifest does not have.
            untouched = [
                p for p in self.patches if self.manifest.written.keys().isdisjoint(p.files)
            ]
            clean, by_hand = stack.peel({**self.files, **self.manifest.originals}, untouched)
            return stack.Peeled(clean, [p for p in self.patches if p in (*present, *by_hand)])
        return stack.peel(self.files, self.patches)


class Entry(NamedTuple):
    fix: Fix
    tree: Tree
    state: str
    patch: Patch | None = None
    detail: str = ""


def read(root: Path, patches: Sequence[Patch]) -> stack.Files:
    names = {name for patch in patches for name in patch.files if (root / name).is_file()}
    return {name: (root / name).read_bytes() for name in sorted(names)}


def trees(target: Path | None) -> list[Tree]:
    """The patchable projects in `target`, or else those that are installed."""
    found = []
    patchable = [project for project in projects.PROJECTS if bundle.series(project)]
    for project in patchable:
        parts = projects.PROJECTS[project].package.split(".")
        folder = target.joinpath(*parts) if target else projects.folder(project)
        if folder and Path(folder, "__init__.py").is_file():
            version = projects.version_in(project, str(folder))
            if version is None:
                raise PatchError(f"{folder} has no package_info.py that states its release.")
            found.append(Tree(project, Path(folder).absolute().parents[len(parts) - 1], version))
    if not found:
        where = f"in {target}" if target else "installed"
        raise PatchError(
            f"None of {', '.join(patchable)} is {where}. Give --target a source checkout or a "
            "site-packages folder."
        )
    return found


@contextmanager
def lock(found: Sequence[Tree], to_change: bool) -> Iterator[None]:
    """Keep other commands out of the trees. First undo what a killed one has left in them."""
    with replacing.locked(tree.folder for tree in found):
        for tree in found:
            if to_change:
                names = {name for patch in tree.patches for name in patch.files}
                replacing.recover(tree.folder, (tree.root / name for name in sorted(names)))
            elif replacing.is_unfinished(tree.folder):
                raise PatchError(
                    f"a `patch apply` or `patch revert` was killed while it changed {tree.folder}. "
                    "Run it again."
                )
        yield


def survey(fixes: Sequence[Fix], found: Sequence[Tree]) -> list[Entry]:
    require_git()
    patched = [fix for fix in fixes if not fix.is_plugin_only]
    return [_entry(fix, tree) for tree in found for fix in patched if tree.project in fix.affected]


def require_git() -> None:
    if not shutil.which("git"):
        raise PatchError(
            "git applies the patches, and is not on the PATH. Install it, or use the plugin "
            "(import mcore_fixes), which needs no patch."
        )


def _entry(fix: Fix, tree: Tree) -> Entry:
    clean, present = tree.peeled
    is_affected = fix.affected[tree.project].include(tree.version)
    current = [patch for patch in tree.patches if not patch.applied_by]
    patch = bundle.patch_for(fix, current, tree.release if is_affected else tree.previous_release)
    for found in (each for each in present if each.fix_id == fix.id):
        if found.applied_by:
            detail = (
                f"mcore-fixes {found.applied_by} or earlier applied it; `patch apply` renews it"
            )
            return Entry(fix, tree, OUTDATED, patch, detail)
        return Entry(fix, tree, APPLIED, found)
    try:
        if patch:
            stack.apply(stack.base_of(patch, clean, tree.patches), patch)
            return Entry(fix, tree, NOT_APPLIED, patch)
    except PatchError as error:
        if is_affected:
            return Entry(fix, tree, CONFLICT, patch, f"in {tree.root}, {error}")
    if not is_affected:
        releases = fix.affected[tree.project]
        is_unmeasured = projects.predates_measurements(tree.project, tree.version)
        caveat = "; the bug may be there" if is_unmeasured else ""
        return Entry(fix, tree, NOT_NEEDED, detail=f"it is for {releases}{caveat}")
    known = ", ".join(bundle.releases_with_patch(fix, tree.project))
    info = projects.PROJECTS[tree.project].package.replace(".", "/") + "/package_info.py"
    detail = f"{info} says {tree.version}, and there are patches for {known} only"
    return Entry(fix, tree, NO_PATCH, detail=detail)


def change(entries: Sequence[Entry], reverse: bool, dry_run: bool = False) -> list[Entry]:
    """Apply or revert the entries that call for it, and return those."""
    problems = [entry for entry in entries if entry.state in (CONFLICT, NO_PATCH)]
    if problems:
        raise PatchError(
            "".join(f"{entry.fix.id}: {entry.detail}\n" for entry in problems)
            + "Nothing was changed. To go on without these, name the others or --skip them. Or use "
            "the plugin (import mcore_fixes), which needs no patch."
        )
    due = [e for e in entries if e.state in (OUTDATED, APPLIED if reverse else NOT_APPLIED)]
    results = {
        tree: _rebuild(tree, [entry for entry in due if entry.tree == tree], reverse)
        for tree in dict.fromkeys(entry.tree for entry in entries)
    }
    if not dry_run:
        changes = {tree.folder: _find_changes(tree, files) for tree, (_, files) in results.items()}
        replacing.replace_all({folder: each for folder, each in changes.items() if each})
        # If we are killed before this, the files show what is applied, and the next run writes it.
        for tree, (patches, files) in results.items():
            if changes[tree.folder] or os.access(tree.folder, os.W_OK):
                manifest.write(tree.folder, patches, tree.peeled.clean, files)
    return due


def _find_changes(tree: Tree, files: stack.Files) -> dict[Path, bytes]:
    return {
        tree.root / name: files[name] for name in sorted(files) if files[name] != tree.files[name]
    }


def _rebuild(tree: Tree, due: Sequence[Entry], reverse: bool) -> tuple[list[Patch], stack.Files]:
    """The patches that the tree should hold, and its files with those."""
    clean, present = tree.peeled
    if not due:
        return present, tree.files
    wanted = [patch for patch in present if all(patch.fix_id != entry.fix.id for entry in due)]
    wanted += [entry.patch for entry in due if entry.patch and not reverse]
    wanted = [patch for patch in tree.patches if patch in wanted]
    try:
        files = stack.build(clean, wanted, tree.patches)
    except PatchError as error:
        raise PatchError(f"{error}.\nNothing was changed.") from None
    changed = sorted(name for name, content in files.items() if content != tree.files[name])
    problems = []
    for name in changed:
        read_only = _read_only_part(tree.root / name)
        if read_only:
            owners = {patch.fix_id for patch in (*present, *wanted) if name in patch.files}
            fix_ids = ", ".join(entry.fix.id for entry in due if entry.fix.id in owners)
            problems.append(f"{fix_ids}: cannot change {name}, because {read_only} is read-only.\n")
    if problems:
        raise PatchError(
            "".join(problems)
            + "Nothing was changed. Make it writable, or use the plugin (import mcore_fixes)."
        )
    return wanted, files


def _read_only_part(path: Path) -> Path | None:
    """The file itself or its folder, if either keeps the file from being replaced."""
    for each in (path, path.resolve().parent):
        # By the mode too, since root may write where someone meant nothing to be written.
        if not os.access(each, os.W_OK) or not each.stat().st_mode & stat.S_IWUSR:
            return each
    return None
