"""What a wrapper calls: to ask before it acts, and to look at its input without ever raising."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

from . import reports, states
from .log import describe, warn_once

F = TypeVar("F", bound=Callable[..., Any])

_checked: set[str] = set()


def _outside_compiled_graphs(function: F) -> F:
    """What torch.compiler.assume_constant_result does, without importing torch.

    The compiler calls the function while it traces, and leaves it out of the graph.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_outside_compiled_graphs
def acts(fix_id: str, message: str | None) -> bool:
    """Count that a wrapper has met its fault, log that once, and answer whether to cure it.

    `message` is "what it met; what it does about that", the second half in words that can follow
    "would have". None counts and logs nothing, for a wrapper that cannot tell if it is needed.
    """
    fix = states.fixes[fix_id]
    if fix_id not in _checked:
        _checked.add(fix_id)
        if len(fix.targets) > 1:  # other code may have replaced one of them since the import
            states.enforce([fix])
    if fix_id in states.halted:
        return False
    is_observing = fix_id in states.observing
    if message and (fix.observable or not is_observing):
        states.hits[fix_id] += 1
        if reports.current:
            reports.current.note_hit(fix_id)
        if is_observing:
            message = message.replace("; ", "; only observing, or the fix would have ", 1)
        warn_once(f"{fix_id}: {message}")
    return not is_observing


@_outside_compiled_graphs
def stand_back(fix_id: str, why: str, details: str = "") -> None:
    """Say that a wrapper has left alone what may be its fault."""
    states.doubts[fix_id] = why
    warn_once(f"{fix_id}: {why}{details}", key=(fix_id, why))


def inspection(fix_id: str) -> Callable[[F], F]:
    """Decorates a function that only looks. On input that it does not understand it gives None."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def careful(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                why = "passed on a call that it did not understand, so the fault may be there"
                stand_back(fix_id, why, f" ({describe(error)})")
                return None

        return cast(F, careful)

    return decorate
