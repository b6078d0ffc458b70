"""Import hooks, wrapping, and the rebinding of aliases: the only code that changes a module."""

from __future__ import annotations

import functools
import inspect
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any, Iterable, Iterator, Sequence

import wrapt.importer

from .. import projects
from ..fix import CannotWrap, Fix, NotNeeded, Place, Target
from . import layers, reports, settings, states
from .log import describe, warn_once
from .states import APPLIED, CHANGED, FAILED, NO_FUNCTION, NOT_NEEDED, Outcome

# What to wrap, by module. A project's top package is here too, with nothing to wrap: once it is
# loaded we can tell that a module we are waiting for does not exist.
_plan: dict[str, list[tuple[Fix, Target, Place]]] = {}
# These have thousands of modules, and import none of the frameworks above them.
_BENEATH = ("torch.", "sympy.", "mpmath.", "numpy.", "triton.")


def install(fixes: Sequence[Fix]) -> None:
    """Apply `fixes` to the modules that are loaded, and to the others as they load."""
    new = [fix for fix in fixes if fix.id not in states.fixes]
    states.fixes.update((fix.id, fix) for fix in new)
    disabled, observed, enabled = (
        settings.named_in(variable, states.fixes)
        for variable in (settings.DISABLE, settings.OBSERVE, settings.ENABLE)
    )
    for fix in new:
        if fix.id in disabled:
            states.disabled.add(fix.id)
        else:
            if fix.id in observed:
                states.observing[fix.id] = f"{settings.OBSERVE} names it"
            elif fix.opt_in and fix.id not in enabled:
                states.observing[fix.id] = f"it is opt-in, and {settings.ENABLE} does not name it"
            for target in fix.targets:
                _plan.setdefault(projects.PROJECTS[target.project].package, [])
                for place in target.places:
                    _plan.setdefault(place.module, []).append((fix, target, place))

    reports.start()
    loaded = []
    for name in _plan:
        module = sys.modules.get(name)
        if module is None:
            wrapt.importer.register_post_import_hook(_hook_for(name), name)
        elif states.is_importing(module):
            _after_import(name, module)
        else:
            loaded.append(name)
    states.enforce(_patch(loaded, suspects=sys.modules))


def catch_up() -> list[Fix]:
    """Patch the modules that another import finder, such as typeguard's, loaded past our hooks."""
    missed = [
        name
        for name in _plan
        if (module := sys.modules.get(name)) is not None
        and states.hooked.get(name) is not module
        and not states.is_importing(module)
    ]
    concerned = _patch(missed, suspects=sys.modules)
    why = "its module was loaded past the import hooks; what ran or was built before is unfixed"
    for fix, _, place in (entry for name in missed for entry in _plan[name]):
        if states.outcomes[place].state == APPLIED:
            states.doubts[fix.id] = why
            warn_once(f"{fix.id}: {why}")
    return concerned


def status() -> dict[str, dict[str, Any]]:
    """Each fix's `state`, `reason` and `hits` by id, in this process at this moment.

    The state is "waiting", "applied", "not needed", "disabled" or "failed".
    """
    catch_up()
    return {
        id_: {"state": o.state, "reason": o.reason, "hits": states.hits[id_]}
        for id_, o in states.of_all().items()
    }


@functools.lru_cache(maxsize=None)
def _hook_for(name: str) -> Any:
    def on_import(module: ModuleType) -> None:
        if sys.modules.get(name) is not None:  # a module can also be run without being registered
            concerned = _patch([name], suspects=_loaded_since(name))
            states.enforce(dict.fromkeys([*concerned, *catch_up()]))
        else:
            _arm_again(name)

    return on_import


def _loaded_since(name: str) -> Iterator[str]:
    """Only the module itself, and one that it imported in a cycle, can hold an alias yet."""
    names = list(sys.modules)
    apart = tuple(prefix for prefix in _BENEATH if not name.startswith(prefix))
    yield from (each for each in names[names.index(name) :] if not each.startswith(apart))


def _arm_again(name: str) -> None:
    """Have the hook called after a reload too, or after another try at an import that raised."""
    # For a loaded module wrapt would call the hook at once, so it has to go into wrapt's private
    # table. Should that change, reloads are all that we lose.
    importer: Any = wrapt.importer
    with suppress(Exception):
        importer.register_post_import_hook(lambda module: None, __name__)  # starts its finder
        waiting = importer._post_import_hooks.setdefault(name, [])
        if _hook_for(name) not in waiting:
            waiting.append(_hook_for(name))


def _after_import(name: str, module: ModuleType) -> None:
    """Patch a half-built module once it is complete, which is too late for an import hook."""
    spec: Any = module.__spec__
    plain: Any = type(spec)

    class Watched(plain):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: Any) -> None:
            super().__setattr__(attribute, value)
            if (
                attribute == "_initializing" and not value
            ):  # importlib's last step, even on an error
                object.__setattr__(self, "__class__", plain)
                _hook_for(name)(module)

    spec.__class__ = Watched


def _patch(names: list[str], suspects: Iterable[str]) -> list[Fix]:
    """Wrap what these modules hold. Returns the fixes whose state that may have settled."""
    replaced: dict[int, tuple[Any, Any]] = {}  # by id, with the old value to keep that id taken
    concerned: dict[Fix, None] = {}
    for name in names:
        _arm_again(name)
        module = states.hooked[name] = sys.modules[name]
        for fix, target, place in _plan[name]:
            outcome = states.outcomes[place] = _wrap(module, fix, target, place, replaced)
            # A wrapper that is in place can spoil nothing, and the package's hook is still to come.
            if (
                outcome.state != APPLIED
                or not _is_loading(target.project)
                or fix.id in states.halted
            ):
                concerned[fix] = None
        for project in (key for key, each in projects.PROJECTS.items() if each.package == name):
            concerned.update(
                (fix, None) for fix in states.fixes.values() if project in fix.affected
            )
    if replaced:
        _rebind(replaced, list(suspects))
    return list(concerned)


def _is_loading(project: str) -> bool:
    package = sys.modules.get(projects.PROJECTS[project].package)
    return package is not None and states.is_importing(package)


def _wrap(
    module: ModuleType, fix: Fix, target: Target, place: Place, replaced: dict[int, tuple[Any, Any]]
) -> Outcome:
    # Any error here would discard the hooks after ours, or be swallowed by Megatron.
    try:
        releases = fix.affected.get(target.project)
        if releases and releases.start_after(projects.version(target.project)):
            return Outcome(NO_FUNCTION, "the wrapper was not written for code this old")
        holder, attribute, value = states.find(module, place)
        current = states.unbound(value)
        while holder is module and id(current) in replaced:  # an alias, yet to be rebound
            value = current = replaced[id(current)][1]
        if current is None:
            return Outcome(NO_FUNCTION, f"there is no {place}")
        if not layers.takes(current, place, holder):
            names = ", ".join(inspect.signature(current).parameters)
            return Outcome(CHANGED, f"{place} has the unknown signature ({names})")
        # By this import of the plugin, or by an earlier one.
        mark = f"{target.wrap.__module__}.{target.wrap.__qualname__}"
        for held in layers.reachable(current, holder):
            if layers.is_ours(held.value) and vars(held.value)[layers.MARK][0] == mark:
                return Outcome(APPLIED, f"wraps {place.name}", held.value)

        original, rebind = _upstreams_own(current, attribute, holder, target)
        try:
            wrapper = functools.wraps(original)(target.wrap(original))
        except NotNeeded as reason:
            return Outcome(NOT_NEEDED, f"{place.name} {reason}", original)
        vars(wrapper)[layers.MARK] = mark, wrapper.__code__  # type: ignore[attr-defined]
        if rebind:
            rebind(wrapper)
        else:
            setattr(holder, attribute, wrapper if value is current else staticmethod(wrapper))
        if holder is module:  # methods are looked up on their class; functions get imported by name
            replaced[id(original)] = original, wrapper
        return Outcome(APPLIED, f"wraps {place.name}", wrapper)
    except CannotWrap as reason:
        return Outcome(FAILED, f"left {place} alone: {reason}")
    except Exception as error:
        return Outcome(FAILED, f"could not wrap {place}: {describe(error)}")


def _upstreams_own(current: Any, name: str, holder: Any, target: Target) -> tuple[Any, Any]:
    """The function to wrap, and if other code holds it, the way to put ours there."""
    if not target.innermost:
        return current, None
    for own, rebind, _ in layers.namesakes(current, name, holder):
        if not layers.is_foreign(own):
            if own is not current and rebind is None:
                raise CannotWrap("other code has wrapped it; import mcore_fixes before that code")
            return own, rebind
    raise CannotWrap("other code has replaced it")


def _rebind(replaced: dict[int, tuple[Any, Any]], module_names: list[str]) -> None:
    """Point the aliases made by `from x import f` at the wrappers."""
    stale = replaced.keys()
    for name in module_names:
        module = sys.modules.get(name)
        # Neither `isinstance` nor `vars`, which would wake lazy modules and proxies.
        if issubclass(type(module), ModuleType):
            namespace = ModuleType.__getattribute__(module, "__dict__")
            if not stale.isdisjoint(map(id, list(namespace.values()))):
                for alias, value in list(namespace.items()):
                    while id(value) in stale:  # more than once if several fixes wrap it
                        value = namespace[alias] = replaced[id(value)][1]
