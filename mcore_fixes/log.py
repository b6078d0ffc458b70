"""The plugin's log lines."""

from __future__ import annotations

import logging

_said: set[object] = set()


def warn_once(message: str, key: object = None) -> None:
    """Once for each message, or for each `key` where the message holds details that vary."""
    if (key or message) not in _said:
        _said.add(key or message)
        logging.getLogger("mcore_fixes").warning("mcore-fixes: %s", message)


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
