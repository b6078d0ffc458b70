"""The plugin's log lines."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import suppress

_said: set[object] = set()


def warn_once(message: str, key: object = None) -> None:
    """Once for each message, or for each `key` where the message holds details that vary."""
    if (key or message) not in _said:
        _said.add(key or message)
        suffix = "" if rank() is None else f" [rank {rank()}]"
        logging.getLogger("mcore_fixes").warning("mcore-fixes: %s%s", message, suffix)


def rank() -> int | None:
    """This process's rank: torch's, or before there is a group, the launcher's."""
    dist = sys.modules.get("torch.distributed")
    with suppress(Exception):  # it may be half imported, or a stub
        if dist and dist.is_initialized() is True:
            return int(dist.get_rank())
    stated = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "")
    return int(stated) if stated.isdecimal() else None


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
