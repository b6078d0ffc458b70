"""What a wrapper calls: to ask before it acts, and to look at its input without ever raising."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

from . import states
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
    """Whether to cure the fault that a wrapper has met. If so, `message` is logged once."""
    if fix_id not in _checked:
        _checked.add(fix_id)
        # Other code may have replaced one of its targets since the import.
        if len(states.fixes[fix_id].targets) > 1:
            states.enforce([states.fixes[fix_id]])
    if fix_id in states.halted:
        return False
    if message:
        warn_once(f"{fix_id}: {message}")
    return True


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
