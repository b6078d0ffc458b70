"""Replacing a package's files together, so that neither an error nor a kill leaves a mixture.

Beside each file we put its new content and a copy of the old. A marker in the package's folder
then says that replacing has begun, and its removal that it is complete. Whoever finds the marker
puts the copies back.
"""

from __future__ import annotations

import fcntl
import glob
import hashlib
import importlib.util
import os
import shutil
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterable, Iterator, Mapping

from . import PatchError

MARKER = ".mcore-fixes-unfinished"
INTERRUPTIONS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


@contextmanager
def locked(folders: Iterable[Path]) -> Iterator[None]:
    """Wait for other commands on these folders. The lock is on the folder, and leaves no file."""
    with ExitStack() as stack:
        for folder in sorted({folder.resolve() for folder in folders}):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def is_unfinished(folder: Path) -> bool:
    return (folder / MARKER).exists()


def replace_all(contents: Mapping[Path, Mapping[Path, bytes]]) -> None:
    """Give files new contents. `contents` has them by the folder of their package."""
    files = {path: content for each in contents.values() for path, content in each.items()}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTIONS)
    try:
        for path, content in files.items():
            _stage(path, content)
        for folder in contents:
            (folder / MARKER).touch()
        for path in files:
            # A new file, since the old one may be a hard link into an installer's cache.
            os.replace(_beside(path, "new"), path.resolve())
            _forget_bytecode(path)
        if not signal.sigpending() & INTERRUPTIONS:
            for folder in contents:
                (folder / MARKER).unlink()
    finally:
        try:
            for folder, paths in contents.items():
                recover(folder, paths)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def recover(folder: Path, paths: Iterable[Path]) -> None:
    """Undo an unfinished replacement of any of `paths`, and clear away what it left."""
    paths = list(paths)
    if is_unfinished(folder):
        for path in filter(Path.is_file, paths):
            old = _copy_for(path, path.read_bytes())
            if old.exists():
                os.replace(old, path.resolve())
                _forget_bytecode(path)
        (folder / MARKER).unlink()
    for path in paths:
        for leftover in glob.glob(f"{glob.escape(str(_beside(path, '')))}*"):
            os.unlink(leftover)


def _beside(path: Path, suffix: str) -> Path:
    real = path.resolve()  # a symbolic link stays, and what it points to changes
    return real.with_name(f".{real.name}.mcore-fixes-{suffix}")


def _copy_for(path: Path, replacement: bytes) -> Path:
    """Named after what replaces it, so that it is never put back over a reinstalled file."""
    return _beside(path, hashlib.sha256(replacement).hexdigest()[:16])


def _stage(path: Path, content: bytes) -> None:
    owner = path.stat()
    for staged in _copy_for(path, content), _beside(path, "new"):
        shutil.copy2(path, staged)
        try:
            os.chown(staged, owner.st_uid, owner.st_gid)
        except PermissionError:
            raise PatchError(
                f"cannot replace {path} and keep its owner.\nNothing was changed. Run this as "
                "its owner or as root, or use the plugin (import mcore_fixes)."
            ) from None
    _beside(path, "new").write_bytes(content)


def _forget_bytecode(path: Path) -> None:
    """Python never compares an unchecked-hash .pyc with its source."""
    for source in {path, path.resolve()}:
        prefixed = Path(importlib.util.cache_from_source(str(source))).parent
        for folder in {source.parent / "__pycache__", prefixed}:
            for compiled in folder.glob(f"{source.stem}.*.pyc"):
                compiled.unlink()
