"""Telling the user about fixes that have failed: a warning, or in strict mode an error."""

from __future__ import annotations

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
