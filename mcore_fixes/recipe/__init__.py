"""A run's settings, from the files that its trainer reads or writes. Imports no framework."""

from __future__ import annotations

from pathlib import Path

from . import checkpoints, logs, yaml_files
from .settings import FORMS, Settings, Unreadable


def read(path: Path) -> Settings:
    """The settings in a log, a YAML file or a checkpoint."""
    if path.is_dir():
        return checkpoints.read_folder(path)
    with path.open("rb") as file:
        head = file.read(logs.MOST_SEARCHED)
    if head.startswith(checkpoints.ZIP) and path.suffix == ".pt":
        return checkpoints.read_file(path)
    if logs.START in head:
        return logs.read(head)
    if b"\0" in head[:4096]:
        raise Unreadable(f"it is not UTF-8 text: unpack it, or save it as UTF-8. {FORMS}")
    return yaml_files.read(head)
