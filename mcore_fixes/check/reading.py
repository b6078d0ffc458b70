"""Finding a run's files, and reading all ranks' of one step."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Callable, Dict, Iterator, NamedTuple

from ..engine import settings
from ..engine.ranks import format_ranks
from ..record import files
from ..record.files import Header
from .result import CannotJudge

Progress = Callable[[str], None]
Paths = Dict[int, Path]  # by rank


class StepId(NamedTuple):
    model: int
    number: int


def find_steps(folder: Path) -> dict[StepId, Paths]:
    if not folder.is_dir():
        raise CannotJudge(f"{folder} is not a folder. Give the job's {settings.RECORD}.")
    found: dict[StepId, Paths] = defaultdict(dict)
    for path in folder.iterdir():
        name = files.NAME.fullmatch(path.name)
        if name:
            model, number, rank = map(int, name.groups())
            found[StepId(model, number)][rank] = path
    if not found:
        raise CannotJudge(
            f"{folder} holds no record. Run the job with MCORE_FIXES_AUTOLOAD=1 and "
            f"{settings.RECORD}={folder} until it has taken an optimizer step, and look in its log "
            "for a warning from mcore-fixes."
        )
    return dict(sorted(found.items()))


def read_ranks(paths: Paths, progress: Progress) -> Iterator[tuple[int, Header, bytes]]:
    first: Header | None = None
    for count, (rank, path) in enumerate(sorted(paths.items()), start=1):
        progress(f"Reading {path.parent}: {count} of {len(paths)} ranks of this step")
        try:
            header, sketches = files.read(path)
        except files.Damaged as why:
            raise CannotJudge(f"{path} cannot be read, because {why}.") from why
        if first is None:
            first = header
            _require_all_ranks(paths, header.world_size)
        if (header.world_size, header.layout) != (first.world_size, first.layout):
            raise _mixed_runs(path)
        yield rank, header, sketches


def _require_all_ranks(paths: Paths, world_size: int) -> None:
    last = paths[max(paths)]
    if max(paths) >= world_size:
        raise _mixed_runs(last)
    missing = [rank for rank in range(world_size) if rank not in paths]
    if missing:
        raise CannotJudge(
            f"{last.parent} has no {last.name.rpartition('-')[0]} from {format_ranks(missing)}. "
            "Record into a folder that all nodes share, or copy their files together. If the job "
            "ended during that step, remove the step's other files."
        )


def _mixed_runs(path: Path) -> CannotJudge:
    return CannotJudge(
        f"{path} is from another layout than the files beside it, so the folder holds more than "
        "one run. Record each run into an empty folder."
    )
