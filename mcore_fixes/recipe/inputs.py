"""Telling which kind of input a path is, and extracting each of its jobs' candidate settings."""

from __future__ import annotations

import mmap
import re
from pathlib import Path

from . import checkpoints, flags, logs, shell, yaml_files
from .candidates import Candidates
from .settings import FORMS, Unreadable

LARGEST_PIPE = 256 * 2**20  # bytes
CONFIGS = (".yaml", ".yml", ".json")
SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm", ".sub")
YAML_KEY = re.compile(r"""\A\s*\{|^["']?[\w.-]+["']?:(\s|$)""", re.MULTILINE)


def extract(path: Path) -> list[Candidates]:
    if path.is_dir():
        return [checkpoints.read_folder(path)]
    with path.open("rb") as file:
        if path.is_file() and path.stat().st_size:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                return _extract_from(mapped, path)
        content = file.read(LARGEST_PIPE + 1)
    if len(content) > LARGEST_PIPE:
        raise Unreadable("a pipe may carry at most 256 MiB. Save the log as a file.")
    return _extract_from(content, path)


def _extract_from(content: logs.Content, path: Path) -> list[Candidates]:
    head = content[: yaml_files.LARGEST + 1]
    if head.startswith(checkpoints.ZIP) and path.suffix == ".pt":
        return [checkpoints.read_file(path)]
    if jobs := logs.read(content):
        return jobs
    if b"\0" in head[:4096]:
        raise Unreadable(f"it is not UTF-8 text: unpack it, or save it as UTF-8. {FORMS}")
    text = "\n".join(head.decode("utf-8-sig", errors="replace").splitlines())
    if path.suffix not in CONFIGS and len(head) <= yaml_files.LARGEST:
        if path.suffix in SCRIPTS or text.startswith("#!"):
            return shell.read(text, path.parent)
        if flags.HOLDS_FLAGS.search(text) and not YAML_KEY.search(text):
            return _read_commands(text, path.parent)
    return [yaml_files.read(head, path.parent)]


def _read_commands(text: str, folder: Path) -> list[Candidates]:
    """A list of flags or one plain command needs no shell parser."""
    lines = flags.COMMENT.sub("", text).replace("\\\n", " ").strip().splitlines()
    has_other_commands = any(line.strip()[:2] not in ("--", "") for line in lines[1:])
    is_list = "".join(lines).startswith("--")
    if not is_list and (has_other_commands or re.search(r"[$;&]", " ".join(lines))):
        return shell.read(text, folder)
    return [flags.read_typed([text + "\n"])]
