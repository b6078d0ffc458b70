"""The patch files: which there are, and which of them a release takes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from . import projects
from .fix import Fix

_PACKAGE = Path(__file__).parent
# The wheel has `patches` and `tests/upstream` inside the package; a checkout has them beside it.
DATA = _PACKAGE if (_PACKAGE / "patches").is_dir() else _PACKAGE.parent


class PatchError(Exception):
    """Something that the user has to put right. The message says what, and how."""


class Patch(NamedTuple):
    path: Path
    text: str

    def header(self, name: str) -> str:
        return re.findall(rf"^{name}: (.*)$", self.text, re.MULTILINE)[0]  # type: ignore[no-any-return]

    @property
    def project(self) -> str:
        return self.path.parent.name

    @property
    def fix_id(self) -> str:
        return self.header("Fix-Id")

    @property
    def releases(self) -> list[str]:
        """The minor releases that it is for."""
        return self.header("Applies-To").split()[1:]

    @property
    def files(self) -> list[str]:
        return re.findall(r"^diff --git a/(\S+) ", self.text, re.MULTILINE)


def series(project: str) -> list[Patch]:
    """All of a project's patches, in the order in which they apply."""
    paths = sorted((DATA / "patches" / project).glob("*.patch"))
    return [Patch(path, path.read_text(encoding="utf-8")) for path in paths]


def patch_for(fix: Fix, project: str, version: str) -> Patch | None:
    release = "{}.{}".format(*projects.minor(version))
    return next((p for p in series(project) if p.fix_id == fix.id and release in p.releases), None)


def releases_with_patch(fix: Fix, project: str) -> list[str]:
    found = [r for patch in series(project) if patch.fix_id == fix.id for r in patch.releases]
    return sorted(found, key=projects.minor)
