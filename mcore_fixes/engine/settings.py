"""The environment variables, and fix ids as people type them."""

from __future__ import annotations

import os
from typing import Collection

from .log import warn_once

DISABLE = "MCORE_FIXES_DISABLE"
OBSERVE = "MCORE_FIXES_OBSERVE"
ENABLE = "MCORE_FIXES_ENABLE"
REPORT = "MCORE_FIXES_REPORT"
STRICT = "MCORE_FIXES_STRICT"


def is_strict() -> bool:
    return os.environ.get(STRICT, "").strip().lower() not in ("", "0", "false", "no", "off")


def normal_id(typed: str) -> str:
    return typed.strip().lower().replace("_", "-")


def no_such_fix(typed: str, known: Collection[str]) -> str:
    import difflib

    nearest = difflib.get_close_matches(typed, known, n=1, cutoff=0)[0]
    return f"there is no fix {typed!r}; the nearest is {nearest!r}"


def named_in(variable: str, known: Collection[str]) -> set[str]:
    typed = {normal_id(word) for word in os.environ.get(variable, "").replace(",", " ").split()}
    for unknown in sorted(typed - {*known, "all"}):
        warn_once(f"{variable}: {no_such_fix(unknown, known)}")
    return set(known) if "all" in typed else typed & set(known)
