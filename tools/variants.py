"""Writing a fix's patch files, as few as git allows.

Releases whose changes are the same share a file, in which each hunk keeps the context that they
all have. It must still name one place only, so that git cannot put it elsewhere in someone's fork.
"""

from __future__ import annotations

import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Sequence

from mcore_fixes import bundle
from mcore_fixes.bundle import Commit, Patch, PatchError, stack
from mcore_fixes.bundle.stack import Files
from mcore_fixes.fix import Fix

HUNK = re.compile(r"^@@ -(\d+),\d+ \+(\d+),\d+ @@(.*)\n((?:[-+ ].*\n)*)", re.MULTILINE)


class Series(NamedTuple):
    """A fix's commits for one release."""

    release: str
    clean: Files
    commits: list[Commit]


class Hunk(NamedTuple):
    before: list[str]
    change: list[str]
    after: list[str]

    @classmethod
    def parse(cls, text: str) -> Hunk:
        lines = text.splitlines(keepends=True)
        changed = [index for index, line in enumerate(lines) if line[0] != " "]
        first, end = changed[0], changed[-1] + 1
        return cls(lines[:first], lines[first:end], lines[end:])

    def without(self, sign: str) -> list[str]:
        return [line[1:] for line in (*self.before, *self.change, *self.after) if line[0] != sign]


def stack_commits(release: str, clean: Files, changes: Sequence[tuple[str, Files]]) -> Series:
    """Each change is a message, and the release with only that commit in it."""
    commits, before = [], clean
    for message, alone in changes:
        after = dict(before)
        for name in (name for name in alone if alone[name] != clean[name]):
            merged = stack.merge(clean[name], before[name], alone[name])
            if merged is None:
                raise PatchError(f"Two commits for {release} change the same lines of {name}.")
            after[name] = merged
        commits.append(Commit(message, stack.diff(before, after)))
        before = after
    return Series(release, clean, commits)


def as_patch(commits: Sequence[Commit]) -> Patch:
    return Patch(Path(), bundle.format_mailbox(commits, {}))


def _common_start(sides: Sequence[list[str]]) -> list[str]:
    return [lines[0] for lines in takewhile(lambda lines: len(set(lines)) == 1, zip(*sides))]


def _with_common_context(diffs: Sequence[str], group: Sequence[Series]) -> str | None:
    matches = [list(HUNK.finditer(diff)) for diff in diffs]
    if len(set(map(len, matches))) > 1:
        return None
    text, done = "", 0
    for alike in zip(*matches):
        first, hunks = alike[0], [Hunk.parse(match[4]) for match in alike]
        before = _common_start([hunk.before[::-1] for hunk in hunks])[::-1]
        after = _common_start([hunk.after for hunk in hunks])
        common = Hunk(before, hunks[0].change, after)
        old, new = common.without("+"), common.without("-")
        name = re.findall(r"^diff --git a/(\S+)", diffs[0][: first.start()], re.MULTILINE)[-1]
        is_ambiguous = any(
            each.clean.get(name, b"").count("".join(old).encode()) > 1 for each in group
        )
        if common != hunks[0] and (is_ambiguous or not before or not after):
            return None
        dropped = len(hunks[0].before) - len(before)
        ranges = f"-{int(first[1]) + dropped},{len(old)} +{int(first[2]) + dropped},{len(new)}"
        text += f"{diffs[0][done : first.start()]}@@ {ranges} @@{first[3]}\n"
        text += "".join([*before, *common.change, *after])
        done = first.end()
    return text + diffs[0][done:]


def share(group: Sequence[Series]) -> list[Commit] | None:
    """Commits that give each of these releases what its own would, if there are such."""
    if len({tuple(commit.message for commit in each.commits) for each in group}) > 1:
        return None
    commits = []
    for alike in zip(*(each.commits for each in group)):
        diff = _with_common_context([commit.diff for commit in alike], group)
        if diff is None:
            return None
        commits.append(Commit(alike[0].message, diff))
    shared = as_patch(commits)
    for _, clean, own in group:
        if not stack.fits(clean, shared):
            return None
        if stack.apply(clean, shared) != stack.apply(clean, as_patch(own)):
            return None
    return commits


def write(fix: Fix, project: str, by_release: Sequence[Series]) -> None:
    groups: list[list[Series]] = []
    for series in by_release:
        fitting = next((group for group in groups if share([*group, series])), None)
        if fitting:
            fitting.append(series)
        else:
            groups.append([series])

    present = bundle.series(project)
    own = [patch for patch in present if patch.fix_id == fix.id]
    number = int(own[0].number) if own else len({patch.fix_id for patch in present}) + 1
    for patch in own:
        patch.path.unlink()
    for group in groups:
        releases = [series.release for series in group]
        trailers = {
            "Fix-Id": fix.id,
            "Bug": fix.report or "none reported",
            "Upstream-Status": fix.upstream,
            "Backport-Of": fix.upstream_commit,
            "Applies-To": " ".join([project, *releases]),
        }
        suffix = f"-{releases[0]}" if len(groups) > 1 else ""
        path = bundle.DATA / "patches" / project / f"{number:04}-{fix.id}{suffix}.patch"
        path.write_text(bundle.format_mailbox(share(group) or group[0].commits, trailers))
        print(path.name, *releases)
