"""Carry patches to all their releases, by three-way merge on the real wheels.

    ./dev refresh [ID ...]                    after a new release, or an edit in .work
    ./dev refresh ID --edit PROJECT==VERSION  first put that release into .work, to change

A fix with several bugs has a commit for each. `--commit N` chooses the one to edit, or with the
next number adds one. A release that needs a person is named, and is left in .work with git's
conflict markers: mend it there, and run this again.
"""

from __future__ import annotations

import argparse
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mcore_fixes import bundle
from mcore_fixes.bundle import stack
from mcore_fixes.bundle.stack import Files
from mcore_fixes.engine import registry
from mcore_fixes.fix import Fix
from mcore_fixes.releases import Release

from . import environments, variants

WORK = environments.ROOT / ".work"
CONFLICT = b"\n<<<<<<< "
NEW = "a new commit"


class Change(NamedTuple):
    message: str
    files: Files  # the release with only this commit in it


class Stuck(Exception):
    """The message says what a person has to do."""


def minor_of(release: Release) -> str:
    return bundle.release_of(release.version)


def root_of(release: Release) -> Path:
    return environments.setup_for(release).folders()[0]


def work_folder(fix: Fix, release: Release) -> Path:
    return WORK / fix.id / f"{release.project}-{minor_of(release)}"


def sources(root: Path) -> Files:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.py")}


def carried(base: Files, theirs: Files, ours: Files) -> Files | None:
    """`ours` with the change from `base` to `theirs`. None if it lacks one of the files."""
    result = dict(ours)
    for name in (name for name in theirs if theirs[name] != base[name]):
        if name not in ours:
            return None
        sides = {"this-release": ours[name], "base": base[name], "patched": theirs[name]}
        by_git = stack.git(["merge-file", "--diff3", *sides], sides)[1]["this-release"]
        # git also gives up where the changes are only next to each other.
        result[name] = (
            CONFLICT in by_git and stack.merge(base[name], ours[name], theirs[name])
        ) or by_git
    return result


def is_resolved(files: Files) -> bool:
    return not any(CONFLICT in content for content in files.values())


def lay_out(fix: Fix, release: Release, files: Files) -> Path:
    folder = work_folder(fix, release)
    if not folder.exists():
        shutil.copytree(root_of(release), folder, ignore=shutil.ignore_patterns("__pycache__"))
        for name, content in files.items():
            (folder / name).unlink()  # it may be a hard link into uv's cache
            (folder / name).write_bytes(content)
    return folder


def read_commits(fix: Fix, release: Release, clean: Files) -> dict[str, Change]:
    """By subject."""
    patch = bundle.patch_for(fix, bundle.series(release.project), minor_of(release))
    if patch is None or not stack.fits(clean, patch):
        return {}
    found, before = {}, clean
    for commit in patch.commits:
        after = stack.apply(before, variants.as_patch([commit]))
        found[commit.subject] = Change(commit.message, carried(before, after, clean) or after)
        before = after
    return found


def read_note(fix: Fix, name: str) -> str | None:
    path = WORK / fix.id / name
    return path.read_text().strip() if path.exists() else None


def carry_commit(
    fix: Fix, clean: dict[Release, Files], old: dict[Release, Files], is_edited: bool
) -> dict[Release, Files]:
    """One commit for each release of `clean`, from those that have it."""
    releases = list(clean)
    folders = {r: work_folder(fix, r) for r in releases if is_edited}
    edited = {r: sources(folder) for r, folder in folders.items() if folder.exists()}
    new = {r: files for r, files in edited.items() if is_resolved(files) and files != clean[r]}
    new = new or {r: files for r, files in old.items() if r not in edited}
    if not new:
        raise Stuck(f"{fix.id} has no patch yet. Start with --edit PROJECT==VERSION.")

    def distance(one: Release, other: Release) -> int:
        return abs(releases.index(one) - releases.index(other))

    def attempt(release: Release, source: Release) -> Files | None:
        # Carrying only the edit keeps whatever a person once did for this release.
        sides = old if source in old and release in old else clean
        return carried(sides[source], new[source], sides[release])

    while left := [release for release in releases if release not in new]:
        release = min(left, key=lambda r: min(distance(r, source) for source in new))
        merged = [attempt(release, each) for each in sorted(new, key=partial(distance, release))]
        resolved = next((files for files in merged if files and is_resolved(files)), None)
        if resolved is None or release in edited:
            folder = lay_out(fix, release, merged[0] or old.get(release, {}))
            raise Stuck(f"{fix.id} needs a person in {folder.relative_to(WORK.parent)}")
        new[release] = resolved
    return new


def refresh(fix: Fix, project: str) -> None:
    """Rewrite the fix's files for `project`."""
    clean = {r: sources(root_of(r)) for r in environments.with_patch(fix, project)}
    series = {release: read_commits(fix, release, files) for release, files in clean.items()}
    patched = [commits for commits in series.values() if commits]
    newest = patched[-1] if patched else {}
    edited, message = read_note(fix, "SUBJECT"), read_note(fix, "MESSAGE")
    lacking = [release for release in series if not series[release]]
    for subject in dict.fromkeys([*newest, *filter(None, [edited])] or [NEW]) if clean else ():
        old = {r: commits[subject].files for r, commits in series.items() if subject in commits}
        # A release without a patch gets the commits of the newest one that has one.
        wanted = [r for r in clean if r in old or not old or (r in lacking and subject in newest)]
        try:
            new = carry_commit(fix, {r: clean[r] for r in wanted}, old, subject == edited)
        except Stuck:
            if (WORK / fix.id).exists() and not edited:
                (WORK / fix.id / "SUBJECT").write_text(subject)
            raise
        for release, files in new.items():
            known = series[release].get(subject) or newest.get(subject)
            text = message if subject == edited and message else known and known.message
            if not text:
                raise Stuck(f"Write the commit message into {WORK / fix.id / 'MESSAGE'}.")
            series[release][subject] = Change(text, files)
    stacked = [
        variants.stack_commits(minor_of(release), clean[release], list(commits.values()))
        for release, commits in series.items()
    ]
    variants.write(fix, project, stacked)


def start_edit(fix: Fix, release: Release, number: int) -> Path:
    commits = list(read_commits(fix, release, sources(root_of(release))).items())
    subject, change = commits[number - 1] if number <= len(commits) else (NEW, Change("", {}))
    folder = lay_out(fix, release, change.files)
    (WORK / fix.id / "SUBJECT").write_text(subject)
    (WORK / fix.id / "MESSAGE").write_text(change.message + "\n")
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("fixes", nargs="*", type=environments.fix, metavar="ID")
    parser.add_argument("--edit", type=environments.release, metavar="PROJECT==VERSION")
    parser.add_argument("--commit", type=int, default=1, metavar="N", help="to edit")
    arguments = parser.parse_args()
    problems = []
    for fix in arguments.fixes or registry.fixes().values():
        if arguments.edit:
            print(start_edit(fix, arguments.edit, arguments.commit))
            continue
        try:
            for project in fix.affected:
                refresh(fix, project)
            shutil.rmtree(WORK / fix.id, ignore_errors=True)
        except Stuck as problem:
            problems.append(str(problem))
    print("".join(f"{line}\n" for line in problems), end="")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
