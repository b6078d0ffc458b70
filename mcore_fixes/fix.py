"""What a fix declares. The engine, the commands and the docs all read these declarations."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from enum import Enum
from typing import Any, Callable, NamedTuple

from . import projects

Function = Callable[..., Any]

# What many fixes have to say about stored checkpoints.
TRAINED_WITH_THE_BUG = "Existing checkpoints still load, but hold weights trained with this bug."
NOT_INVOLVED = "The bug changes no weight and no file, so existing checkpoints are sound."


class NotNeeded(Exception):
    """Raised by a `wrap` function that finds upstream's code right. The message is a sentence."""


class CannotWrap(Exception):
    """Raised by a `wrap` function that does not know the code. The message is a sentence."""


class Location:
    """Where a release keeps a function, written `module:name(parameters)`.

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
    """One function to wrap, and every location where some release keeps it.

        Target(wrap, "megatron.core.tensor_parallel.mappings:_reduce(input_)")

    `wrap` takes upstream's function and returns its replacement. Fixes that name the same `wrap`
    and the same location share one wrapper.

    An `optional` target is one that only some of the affected releases have. An `innermost` target
    goes beneath the wrappers that a trainer has already put there, so that it sees the arguments
    that upstream's function finally gets.

    `only_if` names what a call needs to have the bug, as paths from the function's parameters, such
    as "self.config.window_size". If each is None, False, 0 or missing, the call skips the wrapper.
    They are read at each call, so a setting that a trainer makes later counts too.

    `runs_in` names a class of Megatron's. On a rank whose model holds one, and that meets the fix's
    trigger, every training step calls the function, unless a trainer has its own copy. The wrapper
    then has to call `note_entered`, so that the engine can warn of such a copy.
    """

    def __init__(
        self,
        wrap: Callable[[Function], Function],
        *locations: str,
        optional: bool = False,
        innermost: bool = False,
        only_if: str = "",
        runs_in: str | None = None,
    ) -> None:
        self.wrap = wrap
        self.locations = [Location(text) for text in locations]
        self.optional = optional
        self.innermost = innermost
        self.only_if = only_if.split()
        self.runs_in = runs_in
        self.project = projects.owner(self.locations[0].module)


class Releases(NamedTuple):
    """The releases that have a bug: `Releases("0.8", fixed_in="0.19")` is 0.8 to 0.18.

    Without `fixed_in`, upstream still has the bug. All bounds are minor releases.
    """

    first: str = "0.0"
    fixed_in: str | None = None
    but: tuple[str, ...] = ()  # releases in between that do not have the bug

    def include(self, version: str) -> bool:
        minor = projects.minor(version)
        if self.start_after(version) or minor in map(projects.minor, self.but):
            return False
        return self.fixed_in is None or minor < projects.minor(self.fixed_in)

    def start_after(self, version: str | None) -> bool:
        return version is not None and projects.minor(version) < projects.minor(self.first)

    def may_be_fixed_in(self, version: str) -> bool:
        """Whether it is a source build that has the number of a release that fixes the bug."""
        parsed = projects.parse(version)
        is_source_build = parsed.is_prerelease or parsed.local is not None
        fixing = [projects.minor(each) for each in (self.fixed_in, *self.but) if each]
        return is_source_build and parsed.micro == 0 and projects.minor(version) in fixing

    def include_installed(self, project: str) -> bool:
        """Whether the installed code may have the bug. An unknown version may."""
        folder = projects.folder(project)
        return folder is None or _may_have_bug(self, project, folder)

    def __str__(self) -> str:
        if self.fixed_in is None:
            return f"{self.first} and later"
        major, minor = projects.minor(self.fixed_in)
        last = f"{major}.{minor - 1}"
        if self.first == Releases().first:
            return f"up to {last}"
        span = last if self.first == last else f"{self.first} to {last}"
        return f"{span}, except {', '.join(self.but)}" if self.but else span


@functools.lru_cache(maxsize=None)
def _may_have_bug(releases: Releases, project: str, folder: str) -> bool:
    version = projects.version(project)
    if version is None or releases.include(version):
        return True
    # Upstream's main branch has the next release's number long before it has that release's fixes.
    fixing = [each for each in (releases.fixed_in, *releases.but) if each]
    has_fixing_number = any(projects.parse(version).base_version == f"{each}.0" for each in fixing)
    return has_fixing_number and not projects.is_published(project, folder)


class Damage(Enum):
    """What a bug does to a run, worst first."""

    CORRUPT_FILE = "corrupt file"
    LOST_STATE = "lost state"
    WRONG_GRADIENTS = "wrong gradients"
    HANG = "hang"
    CRASH = "crash"


class When(NamedTuple):
    """One way to meet a bug. All of its parts have to hold."""

    settings: str = ""  # a short Python expression over Megatron-LM's arguments
    releases: Releases | None = None  # of megatron-core, if fewer than the fix affects
    transformer_engine: Releases | None = None
    only_if: str = ""  # what no setting shows, as words that can follow "only if"


@dataclass(eq=False)
class Fix:
    """A fix's declaration. `fixes/tensor_parallel/reduce_noncontiguous.py` is a short example."""

    id: str
    damage: Damage
    symptom: str
    example: str  # the reproducer's case, with the wrong result and the right one
    checkpoints: str  # what the bug and the fix mean for stored checkpoints, in sentences
    affected: dict[str, Releases]  # by project
    triggers: list[When]  # a run meets the bug if one of these holds, and `requires` does
    targets: list[Target]
    requires: str = ""  # the settings that all triggers share
    needs: tuple[str, ...] = ()  # the ids of fixes that should be on together with this one
    only_with: str | None = None  # another project, without which no run can meet the bug
    report: str | None = None  # the address of the public bug report
    upstream_commit: str | None = None  # one or more, whose change our patch brings back
    upstream_note: str | None = None  # where `affected` does not tell all about upstream's state
    patch_needs: tuple[str, ...] = ()  # the fixes whose patches its own relies on
    patch_changes: str = ""  # a module that its patch changes, if none of those holds a target
    limit: str | None = None  # what stays wrong while the fix is in force, in sentences
    # What `check` finds of the bug: kinds of finding, with "gradient" or "update" for `differs`,
    # and "layer" for what --against-hf finds.
    check_finds: tuple[str, ...] = ()
    every_rank: bool = True  # whether a rank without the plugin spoils the other ranks' results
    # A choice of objective that MCORE_FIXES_ENABLE adds to the cure, in sentences. The fix's patch
    # always makes that choice, so `patch apply` takes it only when it is named.
    opt_in: str | None = None
    is_plugin_only: bool = False  # True if no line of the project is at fault, so there is no patch
    observable: bool = True  # False if only a collective or a device sync could detect the bug
    needs_own_code: bool = False  # True if no trainer's recipe meets it, only other code
    shows_on_gloo: Releases | None = None  # if fewer releases show the bug there than on NCCL
    area: str = ""  # the folder that it was found in
    order: int = 0  # among the fixes that wrap one function, from the innermost

    @property
    def module_name(self) -> str:
        """The name shared by the fix's module, its reproducer and its test."""
        return self.id.replace("-", "_")

    @property
    def upstream(self) -> str:
        """Upstream's state, as the catalogue and the patch headers give it."""
        if self.upstream_note:
            return self.upstream_note
        fixed = [f"{name} {each.fixed_in}" for name, each in self.affected.items() if each.fixed_in]
        return f"fixed in {' and '.join(fixed)}" if fixed else "pending"

    def setting_names(self) -> set[str]:
        """The settings that its triggers ask about."""
        expressions = filter(None, [self.requires, *(each.settings for each in self.triggers)])
        return {name for each in expressions for name in compile(each, self.id, "eval").co_names}

    def lacks_its_other_project(self) -> bool:
        return self.only_with is not None and projects.folder(self.only_with) is None

    def targets_for(self, project: str) -> list[Target]:
        """What curing `project` takes, which may include functions of torch that it calls."""
        return [t for t in self.targets if t.project == project or t.project not in self.affected]

    def modules(self, project: str) -> list[str]:
        """The modules of `project` that may hold something to wrap."""
        return [p.module for t in self.targets if t.project == project for p in t.locations]
