"""Carry patches to all their releases, by three-way merge on the real wheels.

    ./dev refresh [ID ...]                    after a new release, or an edit in .work
    ./dev refresh ID --edit PROJECT==VERSION  first put that release into .work, to change

Releases that one file fits share it. A release that needs a person is named, and is left in .work
with git's conflict markers: mend it there, and run this again.
"""

from __future__ import annotations

import argparse
import re
import shutil
import sys
from functools import partial
from pathlib import Path

from mcore_fixes import bundle
from mcore_fixes.bundle import Patch, stack
from mcore_fixes.bundle.stack import Files
from mcore_fixes.engine import registry
from mcore_fixes.fix import Fix
from mcore_fixes.releases import Release

from . import environments

WORK = environments.ROOT / ".work"
MAIL = """\
From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001
From: mcore-fixes <patches@mcore-fixes.invalid>
Date: Fri, 25 Dec 2026 00:00:00 +0000
Subject: [PATCH] """
TRAILERS = r"\n(Fix-Id|Bug|Upstream-Status|Backport-Of|Applies-To): .*"
CONFLICT = b"\n<<<<<<< "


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


def old_state(fix: Fix, release: Release, clean: Files) -> Files | None:
    patch = bundle.patch_for(fix, bundle.series(release.project), minor_of(release))
    return stack.apply(clean, patch) if patch and stack.fits(clean, patch) else None


def message_of(fix: Fix, project: str) -> str:
    edited = WORK / fix.id / "MESSAGE"
    if edited.exists():
        return edited.read_text().strip()
    for patch in (p for name in (project, *fix.affected) for p in bundle.series(name)):
        if patch.fix_id == fix.id:
            header = patch.text.partition("\n---\n")[0].partition("Subject: [PATCH] ")[2]
            return re.sub(TRAILERS, "", header).strip()
    return ""


def refresh(fix: Fix, project: str) -> list[str]:
    """Rewrite the fix's files for `project`, unless a release needs a person. Returns those."""
    releases = environments.with_patch(fix, project)
    clean = {release: sources(root_of(release)) for release in releases}
    old = {release: old_state(fix, release, clean[release]) for release in releases}
    edited = {r: sources(work_folder(fix, r)) for r in releases if work_folder(fix, r).exists()}
    new = {r: files for r, files in edited.items() if is_resolved(files) and files != clean[r]}
    new = new or {r: files for r, files in old.items() if files and r not in edited}
    if releases and not new:
        return [f"{fix.id}: no patch for {project} yet; start with --edit {project}==VERSION"]

    def distance(one: Release, other: Release) -> int:
        return abs(releases.index(one) - releases.index(other))

    def attempt(release: Release, source: Release) -> Files | None:
        # Carrying only the edit keeps whatever a person once did for this release.
        base, ours = old[source], old[release]
        if base is None or ours is None:
            base, ours = clean[source], clean[release]
        return carried(base, new[source], ours)

    stuck = [release for release in edited if release not in new]
    while left := [release for release in releases if release not in (*new, *stuck)]:
        release = min(left, key=lambda r: min(distance(r, source) for source in new))
        nearest = sorted([*new, *stuck], key=partial(distance, release))
        merged = [attempt(release, source) for source in nearest if source in new]
        resolved = next((files for files in merged if files and is_resolved(files)), None)
        if resolved:
            new[release] = resolved
        elif nearest[0] in stuck:
            releases.remove(release)  # it will be easier from that one, once it is mended
        else:
            lay_out(fix, release, merged[0] or old[release] or {})
            stuck.append(release)
    if stuck:
        return [
            f"{fix.id} needs a person in {work_folder(fix, r).relative_to(WORK.parent)}"
            for r in stuck
        ]
    write(fix, project, {release: (clean[release], new[release]) for release in releases})
    return []


def write(fix: Fix, project: str, changes: dict[Release, tuple[Files, Files]]) -> None:
    series, message = bundle.series(project), message_of(fix, project)
    if changes and not message:
        sys.exit(f"Write the commit message into {WORK / fix.id / 'MESSAGE'}.")
    shared: dict[str, list[Release]] = {}  # by diff
    for release, (clean, patched) in changes.items():
        for diff in shared:
            candidate = Patch(Path(), diff)
            if stack.fits(clean, candidate) and stack.apply(clean, candidate) == patched:
                break
        else:
            diff = stack.diff(clean, patched)
        shared.setdefault(diff, []).append(release)

    own = [patch for patch in series if patch.fix_id == fix.id]
    number = int(own[0].path.name[:4]) if own else len({patch.fix_id for patch in series}) + 1
    for patch in own:
        patch.path.unlink()
    for diff, releases in shared.items():
        trailers = {
            "Fix-Id": fix.id,
            "Bug": fix.report or "none reported",
            "Upstream-Status": fix.upstream,
            "Backport-Of": fix.upstream_commit,
            "Applies-To": " ".join([project, *(minor_of(release) for release in releases)]),
        }
        lines = "".join(f"{name}: {value}\n" for name, value in trailers.items() if value)
        suffix = f"-{minor_of(releases[0])}" if len(shared) > 1 else ""
        path = bundle.DATA / "patches" / project / f"{number:04}-{fix.id}{suffix}.patch"
        path.write_text(f"{MAIL}{message}\n\n{lines}---\n{diff}")
        print(path.name, *(minor_of(release) for release in releases))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("fixes", nargs="*", type=environments.fix, metavar="ID")
    parser.add_argument("--edit", type=environments.release, metavar="PROJECT==VERSION")
    arguments = parser.parse_args()
    problems = []
    for fix in arguments.fixes or registry.fixes().values():
        if arguments.edit:
            release = arguments.edit
            print(lay_out(fix, release, old_state(fix, release, sources(root_of(release))) or {}))
            (WORK / fix.id / "MESSAGE").write_text(message_of(fix, release.project) + "\n")
            continue
        stuck = [line for project in fix.affected for line in refresh(fix, project)]
        if not stuck:
            shutil.rmtree(WORK / fix.id, ignore_errors=True)
        problems += stuck
    print("".join(f"{line}\n" for line in problems), end="")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
