"""Finding a run's files, and reading all ranks' of one step."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Callable, Dict, Iterator, NamedTuple

from ..engine import settings
from ..engine.ranks import format_ranks
from ..record import files
from ..record.files import Header, Record
from .result import CannotJudge

Progress = Callable[[str], None]
Paths = Dict[int, Path]  # by rank


class StepId(NamedTuple):
    model: int
    number: int


def find_steps(folder: Path) -> dict[int, dict[int, Paths]]:
    """By the model, and then by the step's number, both in order."""
    if not folder.is_dir():
        raise CannotJudge(f"{folder} is not a folder. Give the job's {settings.RECORD}.")
    named = []
    for path in folder.iterdir():
        if name := files.NAME.fullmatch(path.name):
            named.append((tuple(map(int, name.groups())), path))
    if not named:
        raise CannotJudge(
            f"{folder} holds no record. Run the job with MCORE_FIXES_AUTOLOAD=1 and "
            f"{settings.RECORD}={folder} until it has taken an optimizer step, and look in its log "
            "for a warning from mcore-fixes."
        )
    found: dict[int, dict[int, Paths]] = defaultdict(dict)
    for (model, number, rank), path in sorted(named):
        found[model].setdefault(number, {})[rank] = path
    return dict(found)


def read_ranks(paths: Paths, progress: Progress) -> Iterator[tuple[int, Record]]:
    first: Header | None = None
    for count, (rank, path) in enumerate(paths.items(), start=1):
        step = path.name.rpartition("-")[0]
        progress(f"Reading {step} in {path.parent}: {count} of {len(paths)} ranks")
        try:
            record = files.read(path)
        except files.Damaged as why:
            raise CannotJudge(f"{path} cannot be read, because {why}.") from why
        header = record.header
        if first is None:
            first = header
            _require_all_ranks(paths, header.world_size)
        if _identify(header) != _identify(first):
            raise mixed_runs(path)
        yield rank, record


def _identify(header: Header) -> object:
    return header.world_size, header.layout, header.attempt


def _require_all_ranks(paths: Paths, world_size: int) -> None:
    last = paths[max(paths)]
    if max(paths) >= world_size:
        raise mixed_runs(last)
    missing = [rank for rank in range(world_size) if rank not in paths]
    if missing:
        raise CannotJudge(
            f"{last.parent} has no {last.name.rpartition('-')[0]} from {format_ranks(missing)}. "
            "Record into a folder that all nodes share, or copy their files together. If the job "
            "ended during that step, remove the step's other files."
        )


def mixed_runs(path: Path) -> CannotJudge:
    return CannotJudge(
        f"{path} is from another job, or another attempt of it, than the files beside it. So the "
        "folder holds more than one run. Record each run into an empty folder."
    )
