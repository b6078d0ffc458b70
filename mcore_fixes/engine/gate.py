"""What a wrapper calls: to ask before it acts, and to look at its input without ever raising."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from . import failures, registry, reports, settings, states
from .log import describe, warn_once
from .registry import FAILED, NOT_NEEDED, Mode, Note, Record, Topic

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    P = ParamSpec("P")

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

MOST_MESSAGES = 8  # that a fix keeps for the report


def run_while_tracing(function: F) -> F:
    """What torch.compiler.assume_constant_result does, without importing torch.

    torch.compile calls the function as it traces, and puts only the result into the graph.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_tracing
def should_fix(fix_id: str, message: str) -> bool:
    """Count that a wrapper has met its bug, log that once, and answer whether to cure it.

    `message` says in whole sentences what is wrong, what the fix does about it, and what the user
    should do, if anything.
    """
    if not is_watching(fix_id):
        return False
    record = registry.records[fix_id]
    record.hits += 1
    is_new = message not in record.messages and len(record.messages) < MOST_MESSAGES
    if is_new:
        record.messages.append(message)
    reports.note_hit(fix_id, is_news=is_new)
    if record.only_observes:
        message += " Here the fix only observes, so nothing was changed."
    warn_once(f"{fix_id}: {message}")
    return not record.only_observes


@run_while_tracing
def should_fix_uncounted(fix_id: str) -> bool:
    """For a cure that is harmless if the bug is not there, and cannot find out at no cost."""
    if is_watching(fix_id):
        text = "It cannot count all its hits, since that would take a collective or a device sync."
        _add_note(registry.records[fix_id], Note(Topic.UNCOUNTED, text))
    return is_on(fix_id)


@run_while_tracing
def is_on(fix_id: str) -> bool:
    """Whether the fix may change something. For a step that is no sign of the bug by itself."""
    return is_watching(fix_id) and not registry.records[fix_id].only_observes


@run_while_tracing
def is_watching(fix_id: str) -> bool:
    """Whether the fix is on or observes. A wrapper that fixes share asks this for each of them."""
    record = registry.records[fix_id]
    if not record.is_decided:
        _decide(record)
    return record.mode is not Mode.DISABLE and record.stopped_by is None


def is_chosen(fix_id: str) -> bool:
    """Whether the user has also made the choice that the fix offers."""
    return settings.is_named_in(settings.ENABLE, fix_id)


def _decide(record: Record) -> None:
    """A fix is all or nothing: if one of its targets is not wrapped, no wrapper acts."""
    state = states.state_of_wrappers(record.fix)
    has_other_targets = len(record.fix.targets) > 1
    if state.name == NOT_NEEDED or (state.name == FAILED and has_other_targets):
        record.stopped_by = state
    record.is_decided = True
    if record.stopped_by:
        failures.announce_any([record.fix.id])


@run_while_tracing
def warn_skipped(fix_id: str, message: str, details: str = "") -> None:
    """Say once, and in the fix's state, that a wrapper has not cured what may be its bug."""
    if is_watching(fix_id):
        _add_note(registry.records[fix_id], Note(Topic.SKIPPED, message))
        warn_once(f"{fix_id}: {message} {details}".rstrip(), key=(fix_id, message))


@run_while_tracing
def note_entered(module_name: str) -> None:
    """For the wrapper of a target with `runs_in`, which passes its module's `__name__`."""
    registry.entered.add(module_name)


def _add_note(record: Record, note: Note) -> None:
    if note not in record.notes:
        record.notes.append(note)
        reports.write()


def warn_of_unknown_input(fix_id: str, error: Exception) -> None:
    message = "The fix did not understand a call, and passed it on unchanged. The bug may be there."
    warn_skipped(fix_id, message, f"({describe(error)})")


def never_raises(fix_id: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """Decorates a function that only looks. On input that it does not understand it gives None."""

    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                warn_of_unknown_input(fix_id, error)
                return None

        return guarded

    return decorate
