"""The environment variables, and fix ids as people type them."""

from __future__ import annotations

import os
import re
from typing import Collection

DISABLE = "MCORE_FIXES_DISABLE"
OBSERVE = "MCORE_FIXES_OBSERVE"
ENABLE = "MCORE_FIXES_ENABLE"
REPORT = "MCORE_FIXES_REPORT"
STRICT = "MCORE_FIXES_STRICT"
CHECK_RANKS = "MCORE_FIXES_CHECK_RANKS"
RECORD = "MCORE_FIXES_RECORD"
RECORD_STEPS = "MCORE_FIXES_RECORD_STEPS"
RECORD_ACTIVATIONS = "MCORE_FIXES_RECORD_ACTIVATIONS"
COMPARABLE = "MCORE_FIXES_COMPARABLE"
AUTOLOAD = "MCORE_FIXES_AUTOLOAD"
VARIABLES = (
    *(DISABLE, OBSERVE, ENABLE, REPORT, STRICT, CHECK_RANKS, AUTOLOAD),
    *(RECORD, RECORD_STEPS, RECORD_ACTIVATIONS, COMPARABLE),
)
ALL = "all"
EVERY = re.compile(r"every[ :=-]*([1-9]\d*)( steps)?", re.IGNORECASE)
MOST_STEPS = 10_000  # in one range of steps to record
ACTIVATIONS_GB = 8  # in the files of all ranks together


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def read_steps_to_record() -> tuple[set[int], int]:
    """The steps that are named, and the N of "every N". Neither is given for the default."""
    text = os.environ.get(RECORD_STEPS, "")
    every = EVERY.search(text)
    steps: set[int] = set()
    for item in EVERY.sub("", text, count=1).replace(",", " ").split():
        first, _, last = item.partition("-")
        is_range = first.isdecimal() and (last or first).isdecimal() and not item.endswith("-")
        named = range(int(first), int(last or first) + 1) if is_range else range(0)
        if not named or named[0] == 0 or len(named) > MOST_STEPS:
            raise ValueError(
                f"{RECORD_STEPS} has {item!r}. Write steps from 1, as in 1,2,50-52 or every:1000."
            )
        steps.update(named)
    return steps, int(every[1]) if every else 0


def read_size_of_activations() -> int:
    """In bytes."""
    text = os.environ.get(RECORD_ACTIVATIONS, "").strip().lower()
    size = re.fullmatch(r"(\d+(?:\.\d+)?) *gb", text)
    if not size and text not in ("1", "true", "yes", "on"):
        raise ValueError(f"{RECORD_ACTIVATIONS} is {text!r}. Write 1, or a limit such as 32GB.")
    return int(1e9 * (float(size[1]) if size else ACTIVATIONS_GB))


def normalize_id(typed: str) -> str:
    return typed.strip().lower().replace("_", "-")


def is_named_in(variable: str, fix_id: str) -> bool:
    return not _ids_in(variable).isdisjoint([fix_id, ALL])


def describe_mistakes(known: Collection[str]) -> list[str]:
    """A sentence for each variable or id that cannot have the effect that its user expects."""
    ours = sorted(name for name in os.environ if name.upper().startswith("MCORE_FIXES_"))
    unknown = [name for name in ours if name not in VARIABLES]
    found = [f"{describe_unknown_id(name, VARIABLES, 'variable')}." for name in unknown]
    lists = (DISABLE, OBSERVE, ENABLE)
    for position, variable in enumerate(lists):
        for typed in sorted(_ids_in(variable)):
            winners = [earlier for earlier in lists[:position] if is_named_in(earlier, typed)]
            if typed not in (*known, ALL):
                found.append(f"{variable}: {describe_unknown_id(typed, known)}.")
            elif winners:
                found.append(f"{variable} names {typed}, but {winners[0]} overrules that.")
    return found


def describe_unknown_id(typed: str, known: Collection[str], kind: str = "fix") -> str:
    import difflib

    [nearest] = difflib.get_close_matches(typed, known, n=1, cutoff=0)
    return f"there is no {kind} {typed!r}; the nearest is {nearest!r}"


def _ids_in(variable: str) -> set[str]:
    return set(map(normalize_id, os.environ.get(variable, "").replace(",", " ").split()))
