"""What a fix declares. The engine, `verify`, `patch` and the docs all read these records."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

from . import projects

Function = Callable[..., Any]


class NotNeeded(Exception):
    """Raised by a `wrap` function that finds upstream's code already right."""


class CannotWrap(Exception):
    """Raised by a `wrap` function that does not know the code well enough to change it."""


class Place:
    """A function, written `module:name(parameters)`.

    The parameters are those that the wrapper relies on: the leading positional ones in order,
    and after `*` the keyword-only ones. The function may have more.
    """

    def __init__(self, text: str) -> None:
        self.module, _, call = text.partition(":")
        self.name, _, parameters = call.partition("(")
        positional, _, keywords = parameters.rstrip(")").replace(",", " ").partition("*")
        self.positional = positional.split()
        self.keywords = keywords.split()

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Target:
    """One function to wrap, and every place where some release keeps it.

    `wrap` takes upstream's function and returns its replacement. An `optional` target is one that
    only some of the affected releases have. An `innermost` one corrects what upstream's function
    is finally given, or is imported by name elsewhere, so it goes beneath the wrappers that other
    code has already put there.
    """

    def __init__(
        self,
        wrap: Callable[[Function], Function],
        *places: str,
        optional: bool = False,
        innermost: bool = False,
    ) -> None:
        self.wrap = wrap
        self.places = [Place(text) for text in places]
        self.optional, self.innermost = optional, innermost
        self.project = projects.owner(self.places[0].module)


class Releases(NamedTuple):
    """From `first` to `last`, or onwards if upstream still has the fault.

    "0.16" stands for all of that minor release, and "0.16.1" for one patch release.
    """

    first: str
    last: str | None = None
    but: tuple[str, ...] = ()  # in between, and without the fault

    def include(self, version: str) -> bool:
        is_inside = _compare(version, self.first) >= 0 >= _compare(version, self.last or version)
        return is_inside and all(_compare(version, spared) for spared in self.but)

    def start_after(self, version: str | None) -> bool:
        return version is not None and _compare(version, self.first) < 0

    def __str__(self) -> str:
        if self.last is None:
            return f"{self.first} and later"
        span = self.first if self.first == self.last else f"{self.first} to {self.last}"
        return f"{span}, except {', '.join(self.but)}" if self.but else span


@functools.lru_cache(maxsize=None)
def _compare(version: str, end: str) -> int:
    """Negative, zero or positive, going by as many numbers as `end` has."""
    bound = projects.parsed(end).release
    found = (*projects.parsed(version).release, 0)[: len(bound)]
    return (found > bound) - (found < bound)


@dataclass(eq=False)
class Fix:
    id: str
    symptom: str
    example: str  # the reproducer's case, with the wrong result and the right one
    targets: list[Target]
    affected: dict[str, Releases]  # by project
    bug: str | None  # the public report, if there is one
    upstream: str  # "pending", or the release that fixed it
    # When a run meets the fault: a Python expression over Megatron-LM's arguments, with
    # release(first, last), transformer_engine(first, last), and depends(what) for all else.
    trigger: str = "depends('anything')"
    upstream_commit: str | None = None  # one or more, whose change our patch brings back
    every_rank: bool = True  # whether a rank without the plugin spoils the others' results
    limit: str | None = None  # what stays wrong while the fix is in force
    checkpoints: str | None = None  # what is at stake in those of an affected run
    opt_in: bool = False  # it only observes, unless the user enables it
    observable: bool = True  # False if only a collective or a synchronisation could detect it
    area: str = ""  # the folder that it was found in

    @property
    def module_name(self) -> str:
        """The name shared by the fix's module, its reproducer and its test."""
        return self.id.replace("-", "_")

    def targets_for(self, project: str) -> list[Target]:
        """What curing `project` takes, which may include functions of torch that it calls."""
        return [t for t in self.targets if t.project == project or t.project not in self.affected]

    def modules(self, project: str) -> list[str]:
        """The modules of `project` that may hold something to wrap."""
        return [p.module for t in self.targets if t.project == project for p in t.places]
