"""The plugin's log lines, and the rank that they name."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import suppress
from typing import NamedTuple

# What torchrun and Slurm call a process's rank, and the number of ranks.
LAUNCHER_VARIABLES = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))

_already_said: set[object] = set()


class Position(NamedTuple):
    rank: int
    world_size: int | None


def warn_once(message: str, key: object = None) -> None:
    """Once for each message, or for each `key` where the message holds details that vary."""
    key = key or message
    if key not in _already_said:
        _already_said.add(key)
        position = find_position()
        suffix = f" [rank {position.rank}]" if position else ""
        logging.getLogger("mcore_fixes").warning("mcore-fixes: %s%s", message, suffix)


def find_position() -> Position | None:
    """This process's place in its job: from torch, or else from the launcher."""
    return position_from_torch() or _position_from_launcher()


def position_from_torch() -> Position | None:
    with suppress(Exception):  # torch may be absent, half imported or a stub
        dist = sys.modules["torch.distributed"]
        if dist.is_initialized() is True:
            return Position(int(dist.get_rank()), int(dist.get_world_size()))
    return None


def _position_from_launcher() -> Position | None:
    for names in LAUNCHER_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal():
            return Position(int(rank), int(size) if size.isdecimal() else None)
    return None


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
