"""Telling which kind of input a path is, and extracting each of its jobs' candidate settings."""

from __future__ import annotations

import gzip
import mmap
import re
import sys
import tempfile
import zlib
from pathlib import Path
from typing import IO

from . import checkpoints, configs, documents, flags, logs, shell
from .candidates import Candidates
from .settings import FORMS, Unreadable

LARGEST_STREAM = 256 * 2**20  # bytes, unpacked
STANDARD_INPUT = Path("-")
GZIP = b"\x1f\x8b"
CONFIGS = (".yaml", ".yml", ".json")
SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm", ".sub")
YAML_KEY = re.compile(r"""\A\s*\{|^["']?[\w.-]+["']?:(\s|$)""", re.MULTILINE)


def extract(path: Path) -> list[Candidates]:
    if path == STANDARD_INPUT:
        return _extract_from_stream(sys.stdin.buffer, path)
    if path.is_dir():
        return [checkpoints.read_folder(path)]
    with path.open("rb") as file:
        return (
            _extract_from_file(file, path) if path.is_file() else _extract_from_stream(file, path)
        )


def _extract_from_file(file: IO[bytes], path: Path, may_be_packed: bool = True) -> list[Candidates]:
    start = file.read(len(GZIP))
    file.seek(0)
    if start == GZIP and may_be_packed:
        unpacked = path.with_suffix("") if path.suffix == ".gz" else path
        try:
            return _extract_from_stream(gzip.open(file), unpacked, may_be_packed=False)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise Unreadable(
                "its gzip data is damaged or cut short. `zcat FILE | mcore-fixes audit -` reads "
                "what is there."
            ) from error
    if not start:
        return _extract_from(b"", path)
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return _extract_from(mapped, path)


def _extract_from_stream(
    stream: IO[bytes] | gzip.GzipFile, path: Path, may_be_packed: bool = True
) -> list[Candidates]:
    """Through a file without a name, so that it takes no memory."""
    with tempfile.TemporaryFile() as copy:
        while chunk := stream.read(2**20):
            copy.write(chunk)
            if copy.tell() > LARGEST_STREAM:
                raise Unreadable(
                    "a pipe or a gzip file may hold at most 256 MiB, unpacked. Save the log as a "
                    "plain file, which has no limit."
                )
        copy.seek(0)
        return _extract_from_file(copy, path, may_be_packed)


def _extract_from(content: logs.Content, path: Path) -> list[Candidates]:
    head = content[: documents.LARGEST + 1]
    if head.startswith(checkpoints.ZIP) and path.suffix == ".pt":
        return [checkpoints.read_file(path)]
    if jobs := logs.read(content):
        return jobs
    if b"\0" in head[:4096]:
        raise Unreadable(f"it is not UTF-8 text: unpack it, or save it as UTF-8. {FORMS}")
    text = re.sub(r"\r\n?", "\n", head.decode("utf-8-sig", errors="replace"))
    if path.suffix not in CONFIGS and len(head) <= documents.LARGEST:
        if path.suffix in SCRIPTS or text.startswith("#!"):
            return shell.read(text, path.parent)
        if flags.HOLDS_FLAGS.search(text) and not YAML_KEY.search(text):
            return _read_commands(text, path.parent)
    return [configs.read(documents.read(head, is_json=path.suffix == ".json"), path.parent)]


def _read_commands(text: str, folder: Path) -> list[Candidates]:
    """A list of flags or one plain command needs no shell parser."""
    lines = flags.remove_comments(text).replace("\\\n", " ").strip().splitlines()
    has_other_commands = any(line.strip()[:2] not in ("--", "") for line in lines[1:])
    is_list = "".join(lines).startswith("--")
    if not is_list and (has_other_commands or re.search(r"[$;&`]", " ".join(lines))):
        return shell.read(text, folder)
    return [flags.read_typed([text + "\n"])]
