"""Applying and reverting patches in a source tree: all of them, or none."""

from __future__ import annotations

import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Sequence

from . import bundle, projects
from .bundle import Patch, PatchError
from .fix import Fix

APPLIED = "applied"
NOT_APPLIED = "not applied"
CONFLICT = "conflict"
NOT_NEEDED = "not needed"
NO_PATCH = "no patch"


class Tree(NamedTuple):
    project: str
    root: Path  # the folder that holds the top package, to which a patch's paths are relative
    version: str


class Entry(NamedTuple):
    fix: Fix
    tree: Tree
    state: str
    patch: Patch | None = None
    detail: str = ""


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


def survey(fixes: Sequence[Fix], found: Sequence[Tree]) -> list[Entry]:
    return [_entry(fix, tree) for tree in found for fix in fixes if tree.project in fix.affected]


def _entry(fix: Fix, tree: Tree) -> Entry:
    if not fix.affected[tree.project].include(tree.version):
        # A checkout of main has the next release's number long before it has that one's fixes.
        major, minor = projects.minor(tree.version)
        earlier = bundle.patch_for(fix, tree.project, f"{major}.{max(minor - 1, 0)}")
        if earlier and (entry := _fit(fix, tree, earlier)).state != CONFLICT:
            return entry
        return Entry(fix, tree, NOT_NEEDED, detail=f"it is for {fix.affected[tree.project]}")
    patch = bundle.patch_for(fix, tree.project, tree.version)
    if patch is None:
        known = ", ".join(bundle.releases_with_patch(fix, tree.project))
        info = projects.PROJECTS[tree.project].package.replace(".", "/") + "/package_info.py"
        detail = f"{info} says {tree.version}, and there are patches for {known} only"
        return Entry(fix, tree, NO_PATCH, detail=detail)
    return _fit(fix, tree, patch)


def _fit(fix: Fix, tree: Tree, patch: Patch) -> Entry:
    try:
        patched_files(tree.root, [patch], reverse=True)
        return Entry(fix, tree, APPLIED, patch)
    except PatchError:
        pass
    try:
        patched_files(tree.root, [patch], reverse=False)
        return Entry(fix, tree, NOT_APPLIED, patch)
    except PatchError as error:
        return Entry(fix, tree, CONFLICT, patch, str(error))


def change(entries: Sequence[Entry], reverse: bool, dry_run: bool = False) -> list[Entry]:
    """Apply or revert the entries that call for it, and return those."""
    problems = [entry for entry in entries if entry.state in (CONFLICT, NO_PATCH)]
    if problems:
        raise PatchError(
            "".join(f"{entry.fix.id}: {entry.detail}\n" for entry in problems)
            + "Nothing was changed. Name the other fixes to go on without these, or use the "
            "plugin (import mcore_fixes), which needs no patch."
        )
    due = [entry for entry in entries if entry.state == (APPLIED if reverse else NOT_APPLIED)]
    contents: dict[Path, bytes] = {}
    for tree in dict.fromkeys(entry.tree for entry in due):
        patches = sorted((e.patch for e in due if e.tree == tree and e.patch), reverse=reverse)
        for patch in patches:
            for name in patch.files:
                _require_writable(tree.root / name, patch)
        contents.update(patched_files(tree.root, patches, reverse))
    if not dry_run:
        _replace_all(contents)
    return due


def patched_files(root: Path, patches: Sequence[Patch], reverse: bool) -> dict[Path, bytes]:
    """What the files would hold after `patches`. Works on copies, and changes nothing."""
    names = {name for patch in patches for name in patch.files}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            if not (root / name).is_file():
                raise PatchError(f"{root / name} does not exist")
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / name, Path(scratch, name))
        # Inside some other repository git would skip our paths, so give it none, and no settings.
        isolated = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
        isolated["GIT_DIR"] = os.path.join(scratch, "no-repository")
        for patch in patches:
            command = ["git", "apply", *(["--reverse"] if reverse else []), str(patch.path)]
            done = subprocess.run(
                command, cwd=scratch, env=isolated, capture_output=True, text=True
            )
            if done.returncode:
                why = done.stderr.strip().replace("error: ", "").replace("\n", "; ")
                raise PatchError(f"{patch.path.name} does not fit the files in {root} ({why})")
        return {root / name: Path(scratch, name).read_bytes() for name in names}


def _require_writable(path: Path, patch: Patch) -> None:
    for each in (path, path.parent):
        # By the mode too, since root may write where someone meant nothing to be written.
        if not os.access(each, os.W_OK) or not each.stat().st_mode & stat.S_IWUSR:
            raise PatchError(
                f"{patch.fix_id}: cannot change {path}, because {each} is read-only.\n"
                "Nothing was changed. Make it writable, or use the plugin (import mcore_fixes)."
            )


def _replace_all(contents: dict[Path, bytes]) -> None:
    """Put new files in place of the old, which may be hard links into an installer's cache."""
    with ExitStack() as clean_up:
        staged = {}
        for path, content in contents.items():
            folder = tempfile.TemporaryDirectory(prefix=".mcore-fixes-", dir=path.parent)
            old, new = (Path(clean_up.enter_context(folder), "old"), Path(folder.name, "new"))
            shutil.copy2(path, old)
            new.write_bytes(content)
            shutil.copymode(path, new)
            staged[path] = old, new
        with ExitStack() as undo:
            for path, (old, new) in staged.items():
                os.replace(new, path)
                undo.callback(os.replace, old, path)
            undo.pop_all()
