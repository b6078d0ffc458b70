"""Import hooks, wrapping, and the rebinding of aliases: the only code that changes a module."""

from __future__ import annotations

import functools
import inspect
import sys
from itertools import takewhile
from types import ModuleType
from typing import Any, Iterable, Sequence

import wrapt.importer

from . import projects, settings, states
from .fix import CannotWrap, Fix, Function, NotNeeded, Place, Target
from .log import warn_once
from .states import APPLIED, FAILED, MISSING, NOT_NEEDED, Outcome

# What to wrap, by module. A project's top package is here too, with nothing to wrap: once it is
# loaded we can tell that a module we are waiting for does not exist.
_plan: dict[str, list[tuple[Fix, Target, Place]]] = {}


def install(fixes: Sequence[Fix]) -> None:
    """Apply `fixes` to the modules that are loaded, and to the others as they load."""
    new = [fix for fix in fixes if fix.id not in states.fixes]
    states.fixes.update((fix.id, fix) for fix in new)
    states.disabled.update(settings.disabled(states.fixes) & {fix.id for fix in new})
    for fix in new:
        if fix.id not in states.disabled:
            for target in fix.targets:
                _plan.setdefault(projects.PROJECTS[target.project].package, [])
                for place in target.places:
                    _plan.setdefault(place.module, []).append((fix, target, place))

    loaded = []
    for name in _plan:
        module = sys.modules.get(name)
        if module is None:
            _arm(name)
        elif states.is_importing(module):
            _after_import(module)
        else:
            loaded.append(module)
    if loaded:
        _patch(loaded, suspects=list(sys.modules))


def _arm(name: str) -> None:
    """Have `_on_import` called after the next import or reload of `name`."""
    # Registering a hook starts wrapt's finder, but for a loaded module it would call the hook
    # at once. To wait for a reload, the hook has to go into wrapt's table directly.
    importer: Any = wrapt.importer
    with importer._post_import_hooks_lock:
        if not importer._post_import_hooks_init:
            importer.register_post_import_hook(lambda module: None, __name__)
        waiting = importer._post_import_hooks.setdefault(name, [])
        if _on_import not in waiting:
            waiting.append(_on_import)


def _on_import(module: ModuleType) -> None:
    # Only a module that this one imported, in a cycle, can hold an alias yet.
    newer = takewhile(lambda name: name != module.__name__, reversed(list(sys.modules)))
    _patch([module], suspects=[module.__name__, *newer])


def _after_import(module: ModuleType) -> None:
    """Patch a half-built module once it is complete, which is too late for an import hook."""
    spec: Any = module.__spec__
    plain: Any = type(spec)

    class Watched(plain):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:  # importlib's last step, even on an error
                object.__setattr__(self, "__class__", plain)
                _arm(spec.name)
                if spec.name in sys.modules:
                    _patch([module], suspects=list(sys.modules))

    spec.__class__ = Watched


def _patch(modules: list[ModuleType], suspects: Iterable[str]) -> None:
    replaced: dict[int, tuple[Any, Any]] = {}  # by id, with the old value to keep that id taken
    for module in modules:
        _arm(module.__name__)
        before = [(place, states.find(module, place)[2]) for _, _, place in _plan[module.__name__]]
        for fix, target, place in _plan[module.__name__]:
            states.outcomes[place] = _wrap(module, fix, target, place)
        for place, old in before:
            new = states.find(module, place)[2]
            # Methods are looked up on their class; only functions get imported by name.
            if new is not old and "." not in place.name:
                replaced[id(old)] = old, new
    if replaced:
        _rebind(replaced, suspects)
    _complain({module.__name__ for module in modules})


def _wrap(module: ModuleType, fix: Fix, target: Target, place: Place) -> Outcome:
    # Any error here would discard the hooks after ours, or be swallowed by Megatron.
    try:
        if fix.affected[target.project].start_after(projects.version(target.project)):
            return Outcome(MISSING, "the wrapper was not written for code this old")
        holder, attribute, value = states.find(module, place)
        original = states.unbound(value)
        if original is None:
            return Outcome(MISSING, f"there is no {place}")
        if not _takes(original, place):
            return Outcome(MISSING, f"{place} has the unknown signature {_signature(original)}")
        wrapper = next((f for f in states.layers(original) if _made_by(f, target)), None)
        if wrapper is None:
            wrapper = functools.wraps(original)(target.wrap(original))
            vars(wrapper)["_mcore_fixes"] = _name(target), wrapper.__code__  # type: ignore[attr-defined]
            setattr(holder, attribute, wrapper if value is original else staticmethod(wrapper))
        return Outcome(APPLIED, f"wraps {place.name}", wrapper)
    except NotNeeded as reason:
        return Outcome(NOT_NEEDED, f"{place.name} {reason}")
    except CannotWrap as reason:
        return Outcome(FAILED, f"left {place} alone: {reason}")
    except Exception as error:
        return Outcome(FAILED, f"could not wrap {place}: {error!r}")


def _name(target: Target) -> str:
    return f"{target.wrap.__module__}.{target.wrap.__qualname__}"


def _made_by(function: Any, target: Target) -> bool:
    """Whether this or an earlier import of the plugin made `function`.

    The mark includes the code object because `functools.wraps` copies marks to other functions.
    """
    mark = _name(target), getattr(function, "__code__", None)
    return bool(getattr(function, "_mcore_fixes", None) == mark)


def _takes(function: Function, place: Place) -> bool:
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    leading = positional[: len(place.positional)]
    return leading == place.positional and keywords.issuperset(place.keywords)


def _signature(function: Function) -> str:
    return f"({', '.join(inspect.signature(function).parameters)})"


def _rebind(replaced: dict[int, tuple[Any, Any]], module_names: Iterable[str]) -> None:
    """Point the aliases made by `from x import f` at the wrappers."""
    stale = replaced.keys()
    for name in module_names:
        module = sys.modules.get(name)
        # Neither `isinstance` nor `vars`, which would wake lazy modules and proxies.
        if issubclass(type(module), ModuleType):
            namespace = ModuleType.__getattribute__(module, "__dict__")
            if not stale.isdisjoint(map(id, list(namespace.values()))):
                for alias, value in list(namespace.items()):
                    if id(value) in stale:
                        namespace[alias] = replaced[id(value)][1]


def _complain(module_names: set[str]) -> None:
    """Report the fixes that the loading of these modules has shown to be failed."""
    problems = []
    for fix in states.fixes.values():
        for project in () if fix.id in states.disabled else fix.affected:
            if module_names & {projects.PROJECTS[project].package, *fix.modules(project)}:
                outcome = states.of_project(fix, project)
                if outcome.state == FAILED:
                    problems.append((fix.id, f"{fix.id} is not in force: {outcome.reason}"))
    if problems and settings.is_strict():
        ids, texts = zip(*problems)
        raise RuntimeError(
            f"mcore-fixes: {'. '.join(texts)}. To go on without it, unset {settings.STRICT} "
            f"or add {','.join(ids)} to {settings.DISABLE}."
        )
    for fix_id, text in problems:
        warn_once((FAILED, fix_id), text)
