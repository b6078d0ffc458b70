"""All that the engine remembers: one record a fix, and what came of wrapping each location."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from types import ModuleType
from typing import NamedTuple

from ..fix import Fix, Function, Location

# The states of a fix, as `status()` gives them.
WAITING = "waiting"
APPLIED = "applied"
NOT_NEEDED = "not needed"
DISABLED = "disabled"
FAILED = "failed"
# Three more that only a location can have. Its fix has then failed, unless the release explains it.
CHANGED = "changed"  # the function has other parameters, or its module does not import
NO_FUNCTION = "no function"
NO_MODULE = "no module"


class Topic(Enum):
    """What a note is about, so that no code has to search its words."""

    CAUSE = auto()  # why the fix is in this state
    WRAPS = auto()  # a function that it wraps
    UNMEASURED = auto()  # the release is left alone, and may have the bug
    UNTESTED = auto()  # the release is wrapped, but is not one that we have tested
    LIMIT = auto()  # what the fix does not cure
    PATCHED = auto()  # the source patch is in the installed files
    SKIPPED = auto()  # in this process, something that may be the bug went unfixed
    UNCOUNTED = auto()  # in this process, the fix ran where it cannot tell if it met the bug


class Note(NamedTuple):
    topic: Topic
    text: str  # one or more whole sentences


class State(NamedTuple):
    name: str
    notes: tuple[Note, ...] = ()

    @classmethod
    def because(cls, name: str, text: str, topic: Topic = Topic.CAUSE) -> State:
        return cls(name, (Note(topic, text),))

    @property
    def reason(self) -> str:
        return " ".join(note.text for note in self.notes)

    def texts_about(self, topic: Topic) -> list[str]:
        return [note.text for note in self.notes if note.topic is topic]


class Mode(Enum):
    """What the environment variables ask of a fix."""

    ON = auto()
    OBSERVE = auto()
    DISABLE = auto()


@dataclass
class Record:
    fix: Fix
    mode: Mode
    hits: int = 0
    messages: list[str] = field(default_factory=list)  # what it said about its hits, each once
    notes: list[Note] = field(default_factory=list)  # what its wrappers had to add to its state
    # Whether its wrappers act is decided when one of them first asks, and never again. Deciding
    # anew, at a moment that only one rank has, would make the ranks' collectives differ.
    is_decided: bool = False
    stopped_by: State | None = None  # the state that made the decision a no

    @property
    def only_observes(self) -> bool:
        return self.mode is Mode.OBSERVE


class Attempt(NamedTuple):
    """What came of wrapping one location."""

    module: ModuleType
    state: State
    function: Function | None = None  # our wrapper, or the function that was found to be right


records: dict[str, Record] = {}  # by fix id
attempts: dict[Location, Attempt] = {}
entered: set[str] = set()  # the modules of the wrappers with `runs_in` that have run
import_errors: dict[str, str] = {}  # by module, where `mcore-fixes status` could not import it


def fixes() -> dict[str, Fix]:
    """Every fix, by its id."""
    return {fix_id: record.fix for fix_id, record in records.items()}
