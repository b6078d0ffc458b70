"""The patch files: which there are, and which of them a release takes."""

from __future__ import annotations

import functools
import re
import tarfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from .. import projects
from ..fix import Fix

_PACKAGE = Path(__file__).parents[1]
# The wheel has `patches` and `tests/upstream` inside the package; a checkout has them beside it.
DATA = _PACKAGE if (_PACKAGE / "patches").is_dir() else _PACKAGE.parent
# What 0.1.0 to 0.3.0 applied. They kept no manifest in the tree, so this never changes.
OLD_PATCHES = "until-0.3.0.tar.gz"
MAIL = """\
From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001
From: mcore-fixes <patches@mcore-fixes.invalid>
Date: Fri, 25 Dec 2026 00:00:00 +0000
Subject: """
TRAILERS = re.compile(r"\n(Fix-Id|Bug|Upstream-Status|Backport-Of|Applies-To): .*")


class PatchError(Exception):
    """Something that the user has to put right. The message says what, and how."""


class Commit(NamedTuple):
    message: str  # without the mail's headers and our trailers
    diff: str

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]


@dataclass(frozen=True)
class Patch:
    """One fix for some releases: a mailbox with a commit for each of its bugs."""

    path: Path
    text: str
    applied_by: str = ""  # our earlier release that had it, if it has changed since

    def header(self, name: str) -> str | None:
        found = re.search(rf"^{name}: (.*)$", self.text, re.MULTILINE)
        return found[1] if found else None

    @cached_property
    def fix_id(self) -> str:
        return self.header("Fix-Id") or ""

    @cached_property
    def releases(self) -> list[str]:
        """The minor releases that it is for."""
        return (self.header("Applies-To") or "").split()[1:]

    @cached_property
    def files(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"^diff --git a/(\S+) ", self.text, re.MULTILINE)))

    @cached_property
    def commits(self) -> list[Commit]:
        found = []
        for mail in filter(None, self.text.split(MAIL)):
            header, start, diff = mail.partition("diff --git")
            message = re.sub(r"^\[PATCH.*?\] ", "", header.partition("\n---\n")[0])
            found.append(Commit(TRAILERS.sub("", message).strip(), start + diff))
        return found

    @property
    def number(self) -> str:
        """Its place in the series, as in 0012."""
        return self.path.name.partition("-")[0]


def format_mailbox(commits: Sequence[Commit], trailers: dict[str, str | None]) -> str:
    """The trailers are about all commits, so with several they go where `git am` drops them."""
    lines = "".join(f"{name}: {value}\n" for name, value in trailers.items() if value)
    if len(commits) == 1:
        message = f"{commits[0].message}\n\n{lines}".rstrip()
        return f"{MAIL}[PATCH] {message}\n---\n{commits[0].diff}"
    mails = []
    for number, (message, diff) in enumerate(commits, start=1):
        notes = f"{lines}\n" if number == 1 and lines else ""
        mails.append(f"{MAIL}[PATCH {number}/{len(commits)}] {message}\n---\n{notes}{diff}")
    return "".join(mails)


def series(project: str) -> list[Patch]:
    """All of a project's patches, in the order in which they apply."""
    return _read(DATA / "patches" / project, "*.patch")


@functools.lru_cache(maxsize=None)
def read_old_patches(project: str) -> list[Patch]:
    """Each is filed under the last of our releases that had it."""
    path = DATA / "patches" / project / OLD_PATCHES
    if not path.exists():
        return []
    with tarfile.open(path) as archive:
        files: Any = {Path(each.name): archive.extractfile(each) for each in archive}
        return [Patch(name, files[name].read().decode(), name.parent.name) for name in files]


def _read(folder: Path, pattern: str) -> list[Patch]:
    return [Patch(path, path.read_text(encoding="utf-8")) for path in sorted(folder.glob(pattern))]


def release_of(version: str) -> str:
    return "{}.{}".format(*projects.minor(version))


def patch_for(fix: Fix, patches: Sequence[Patch], release: str) -> Patch | None:
    return next((p for p in patches if p.fix_id == fix.id and release in p.releases), None)


def releases_with_patch(fix: Fix, project: str) -> list[str]:
    found = [r for patch in series(project) if patch.fix_id == fix.id for r in patch.releases]
    return sorted(found, key=projects.minor)
