"""Telling of failed fixes and mistaken variables: a warning, or in strict mode an error."""

from __future__ import annotations

import sys
from typing import Iterable

from . import registry, settings, states
from .log import warn_once


def find_failures(fix_ids: Iterable[str]) -> dict[str, str]:
    """The reason of each of these fixes that is on and has failed, by id."""
    records = [registry.records[fix_id] for fix_id in fix_ids]
    found = {r.fix.id: states.state_of(r) for r in records if r.mode is registry.Mode.ON}
    return {fix_id: s.reason for fix_id, s in found.items() if s.name == registry.FAILED}


def announce(reasons: dict[str, str], is_strict: bool) -> None:
    messages = [f"{fix_id} is not in force. {reason}" for fix_id, reason in reasons.items()]
    if messages and is_strict:
        raise RuntimeError(
            f"mcore-fixes: {' '.join(messages)} To go on without it, unset {settings.STRICT} "
            f"or add {','.join(reasons)} to {settings.DISABLE}."
        )
    for message in messages:
        warn_once(message)


def announce_any(fix_ids: Iterable[str]) -> None:
    announce(find_failures(fix_ids), settings.is_set(settings.STRICT))


def announce_mistakes() -> None:
    """In the variables. Our own commands go on, since they are how one finds out what is wrong."""
    mistakes = settings.describe_mistakes(registry.records)
    started_as = getattr(sys, "orig_argv", [])[1:]
    is_ours = ("-m", "mcore_fixes") in zip(started_as, started_as[1:])
    is_ours |= "".join(sys.argv[:1]).rpartition("/")[-1] == "mcore-fixes"
    if mistakes and settings.is_set(settings.STRICT) and not is_ours:
        raise RuntimeError(
            f"mcore-fixes: {' '.join(mistakes)} Correct that, or to go on, unset {settings.STRICT}."
        )
    for sentence in mistakes:
        warn_once(sentence)
