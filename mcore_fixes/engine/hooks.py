"""The import hooks: which modules to wrap, and when."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import wrapt.importer

from .. import projects
from ..fix import Fix, Location, Target
from . import failures, registry, reports, settings, states, unwrapping
from .log import warn_once
from .registry import APPLIED, Mode, Note, Record, Topic
from .wrapping import Wrapping

# These have thousands of modules, and import none of the frameworks above them.
LOW_LEVEL_PACKAGES = ("torch.", "sympy.", "mpmath.", "numpy.", "triton.")


class Job(NamedTuple):
    """One location to wrap."""

    fix: Fix | None  # None for a wrapper that the plugin itself needs
    target: Target
    location: Location


# By module. A project's top package is here too, with nothing to wrap: once it is loaded we can
# tell that a module we are waiting for does not exist.
_jobs: dict[str, list[Job]] = {}
_seen_modules: dict[str, ModuleType] = {}  # by name: the module whose jobs were done last


def install(fixes: Sequence[Fix], own_targets: Sequence[Target] = ()) -> None:
    """Apply `fixes` to the modules that are loaded, and to the others as they load."""
    new = [fix for fix in fixes if fix.id not in registry.records]
    registry.records.update({fix.id: Record(fix, _read_mode(fix)) for fix in new})
    for fix in sorted(new, key=lambda fix: fix.order):
        if registry.records[fix.id].mode is not Mode.DISABLE:
            _plan(fix, fix.targets)
    _plan(None, own_targets)
    failures.announce_mistakes()
    reports.start()

    loaded = []
    for name in _jobs:
        module = sys.modules.get(name)
        if module is None:
            wrapt.importer.register_post_import_hook(_hook_for(name), name)
        elif unwrapping.is_importing(module):
            _hook_once_complete(name, module)
        else:
            loaded.append(name)
    failures.announce_any(_wrap_modules(loaded, may_hold_aliases=sys.modules))


def _read_mode(fix: Fix) -> Mode:
    if settings.is_named_in(settings.DISABLE, fix.id):
        return Mode.DISABLE
    if settings.is_named_in(settings.OBSERVE, fix.id):
        return Mode.OBSERVE
    return Mode.ON


def _plan(fix: Fix | None, targets: Sequence[Target]) -> None:
    for target in targets:
        _jobs.setdefault(projects.PROJECTS[target.project].package, [])
        for location in target.locations:
            _jobs.setdefault(location.module, []).append(Job(fix, target, location))


def catch_up() -> list[str]:
    """Wrap the modules that another import finder, such as typeguard's, loaded past our hooks.

    Returns the ids of the fixes that this may have made fail.
    """
    missed = [name for name in _jobs if _was_missed(name)]
    concerned = _wrap_modules(missed, may_hold_aliases=sys.modules)
    text = (
        "Its module was loaded past the import hooks, so what ran or was built before is unfixed."
    )
    note = Note(Topic.SKIPPED, text)
    for name in missed:
        for fix, _, location in _jobs[name]:
            attempt = registry.attempts.get(location)
            is_wrapped = attempt is not None and attempt.state.name == APPLIED
            if fix and is_wrapped and note not in registry.records[fix.id].notes:
                registry.records[fix.id].notes.append(note)
                warn_once(f"{fix.id}: {text}")
    return concerned


def _was_missed(name: str) -> bool:
    module = sys.modules.get(name)
    if module is None or module is _seen_modules.get(name):
        return False
    return not unwrapping.is_importing(module)


@functools.lru_cache(maxsize=None)
def _hook_for(name: str) -> Callable[[ModuleType], None]:
    def on_import(module: ModuleType) -> None:
        if sys.modules.get(name) is None:  # a module can also be run without being registered
            _register_again(name)
            return
        concerned = _wrap_modules([name], may_hold_aliases=_loaded_since(name))
        failures.announce_any(dict.fromkeys([*concerned, *catch_up()]))

    return on_import


def _loaded_since(name: str) -> Iterator[str]:
    """Only the module itself, and one that it imported in a cycle, can hold an alias yet."""
    names = list(sys.modules)
    unrelated = tuple(prefix for prefix in LOW_LEVEL_PACKAGES if not name.startswith(prefix))
    yield from (each for each in names[names.index(name) :] if not each.startswith(unrelated))


def _register_again(name: str) -> None:
    """Have the hook called after a reload too, or after another try at an import that raised."""
    # For a loaded module wrapt would call the hook at once, so it has to go into wrapt's own table.
    importer: Any = wrapt.importer
    importer.register_post_import_hook(lambda module: None, __name__)  # starts its finder
    waiting = importer._post_import_hooks.setdefault(name, [])
    if _hook_for(name) not in waiting:
        waiting.append(_hook_for(name))


def _hook_once_complete(name: str, module: ModuleType) -> None:
    """For a module that is being imported right now, which is too late for an import hook."""
    spec: Any = module.__spec__
    spec_class: Any = type(spec)

    class WatchedSpec(spec_class):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: object) -> None:
            super().__setattr__(attribute, value)
            # This is importlib's last step, even after an error.
            if attribute == "_initializing" and not value:
                object.__setattr__(self, "__class__", spec_class)
                _hook_for(name)(module)

    spec.__class__ = WatchedSpec


def _wrap_modules(names: list[str], may_hold_aliases: Iterable[str]) -> list[str]:
    """Do these modules' jobs. Returns the ids of the fixes that may have failed by now."""
    wrapping = Wrapping()
    concerned = []
    for name in names:
        _register_again(name)
        module = _seen_modules[name] = sys.modules[name]
        for fix, target, location in _jobs[name]:
            if fix and not _is_needed(fix, target):
                continue
            attempt = registry.attempts[location] = wrapping.wrap(module, target, location)
            # While the package is loading, its own hook is still to come, and checks every fix.
            if fix and not (attempt.state.name == APPLIED and _is_loading(target.project)):
                concerned.append(fix.id)
    wrapping.rebind_aliases(may_hold_aliases)
    for project, about in projects.PROJECTS.items():
        if about.package in names:
            _wrap_skipped_helpers(project)
            concerned += [fix.id for fix in registry.fixes().values() if project in fix.affected]
    return list(dict.fromkeys(concerned))


def _wrap_skipped_helpers(project: str) -> None:
    """Wrap the functions of torch that the project's fixes need after all.

    When torch was imported, the path may still have led to a release without their bugs.
    """
    wrapping = Wrapping()
    for name, module in _seen_modules.items():
        for fix, target, location in _jobs[name]:
            is_helper = fix and project in fix.affected and target.project not in fix.affected
            if fix and is_helper and location not in registry.attempts and _is_needed(fix, target):
                registry.attempts[location] = wrapping.wrap(module, target, location)
    wrapping.rebind_aliases(sys.modules)


def _is_needed(fix: Fix, target: Target) -> bool:
    try:
        return states.release_needs(fix, target)
    except Exception:  # working out the fix's state meets the same error, and reports it
        return False


def _is_loading(project: str) -> bool:
    package = sys.modules.get(projects.PROJECTS[project].package)
    return package is not None and unwrapping.is_importing(package)
