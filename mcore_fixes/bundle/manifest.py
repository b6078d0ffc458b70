"""What `patch apply` leaves in a tree, as quilt does, so that any later release can undo it.

`.mcore-fixes/manifest.json` in the project's package holds the patches that are applied, each
patched file's original, and a digest of what was written in its place.
"""

from __future__ import annotations

import hashlib
import json
import shutil
from pathlib import Path
from typing import NamedTuple, Sequence

from ..version import __version__
from . import Patch, PatchError
from .stack import Files

FOLDER, FILE = ".mcore-fixes", "manifest.json"
FORMAT = 1
AS_TEXT = ("utf-8", "surrogateescape")  # which keeps any byte


class Manifest(NamedTuple):
    patches: list[Patch]
    originals: Files
    written: dict[str, str]  # by file: its digest

    def describes(self, files: Files) -> bool:
        """False once someone has edited one of the files, or has reinstalled the package."""
        return all(_digest(files.get(name, b"")) == self.written[name] for name in self.written)


def read(package: Path) -> Manifest | None:
    path = package / FOLDER / FILE
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise PatchError(f"A later mcore-fixes wrote {path}. Use that release, or a later one.")
        return Manifest(
            [Patch(Path(name), text, stored["by"]) for name, text in stored["patches"].items()],
            {name: file["original"].encode(*AS_TEXT) for name, file in stored["files"].items()},
            {name: file["written"] for name, file in stored["files"].items()},
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise PatchError(
            f"{path} is damaged ({error!r}). Delete it: the patches that this release of "
            "mcore-fixes has are recognised without it."
        ) from None


def write(package: Path, patches: Sequence[Patch], clean: Files, patched: Files) -> None:
    """Without patches, nothing of ours stays in the tree."""
    folder = package / FOLDER
    if not patches:
        shutil.rmtree(folder, ignore_errors=True)
        return
    stored = {
        "format": FORMAT,
        "by": __version__,
        "patches": {patch.path.name: patch.text for patch in patches},
        "files": {
            name: {"original": clean[name].decode(*AS_TEXT), "written": _digest(patched[name])}
            for name in sorted({name for patch in patches for name in patch.files})
        },
    }
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    unfinished = folder / f"{FILE}.new"
    unfinished.write_text(json.dumps(stored, indent=1))
    unfinished.replace(folder / FILE)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
