"""Putting wrappers in place, and rebinding aliases. No other code changes a module for good."""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType
from typing import Any, Iterable, NamedTuple

from ..fix import CannotWrap, Function, Location, NotNeeded, Target
from . import unwrapping
from .log import describe
from .registry import APPLIED, CHANGED, FAILED, NO_FUNCTION, NOT_NEEDED, Attempt, State, Topic
from .unwrapping import Held, Mark, Slot


class Replacement(NamedTuple):
    original: Function  # kept alive, so that no other object gets its id
    wrapper: Function


class Wrapping:
    """One round of wrapping: `wrap` each location, and then `rebind_aliases` once."""

    def __init__(self) -> None:
        self._replaced: dict[int, Replacement] = {}  # by the id of the original

    def wrap(self, module: ModuleType, target: Target, location: Location) -> Attempt:
        # An error in an import hook would discard the hooks after it, or be swallowed by Megatron.
        try:
            return self._wrap(module, target, location)
        except CannotWrap as reason:
            text = f"The fix left {location} alone. {reason}"
        except Exception as error:
            text = f"Wrapping {location} raised {describe(error)}."
        return Attempt(module, State.because(FAILED, text))

    def _wrap(self, module: ModuleType, target: Target, location: Location) -> Attempt:
        slot = unwrapping.find_slot(module, location)
        if slot.holder is module:  # it may be an alias that is yet to be rebound
            slot = slot._replace(function=self._latest(slot.function))
        if slot.function is None:
            return Attempt(module, State.because(NO_FUNCTION, f"There is no {location}."))
        if not unwrapping.has_parameters(slot.function, location, slot.holder):
            names = ", ".join(inspect.signature(slot.function).parameters)
            text = f"{location} has the unknown signature ({names})."
            return Attempt(module, State.because(CHANGED, text))

        applied = State.because(APPLIED, f"It wraps {location.name}.", Topic.WRAPS)
        made_by = f"{target.wrap.__module__}.{target.wrap.__qualname__}"
        for held in unwrapping.walk(slot.function, slot.holder):
            mark = unwrapping.read_mark(held.value)
            if mark and mark.made_by == made_by:  # for another fix, or by an earlier import
                return Attempt(module, applied, held.value)

        original = _find_innermost(slot) if target.innermost else Held(slot.function)
        try:
            wrapper = make_wrapper(target, original.value, slot.attribute)
        except NotNeeded as reason:
            return Attempt(module, State.because(NOT_NEEDED, str(reason)), original.value)
        vars(wrapper)[unwrapping.MARK] = Mark(made_by, wrapper.__code__)
        if original.replace:
            original.replace(wrapper)
        else:
            setattr(
                slot.holder, slot.attribute, staticmethod(wrapper) if slot.is_static else wrapper
            )
        if slot.holder is module:  # a method is looked up on its class, and has no aliases
            self._replaced[id(original.value)] = Replacement(original.value, wrapper)
        return Attempt(module, applied, wrapper)

    def _latest(self, function: Function) -> Function:
        while id(function) in self._replaced:  # more than once if several fixes wrap it
            function = self._replaced[id(function)].wrapper
        return function

    def rebind_aliases(self, module_names: Iterable[str]) -> None:
        """Point the names that `from x import f` made in these modules at the wrappers."""
        if not self._replaced:
            return
        for name in list(module_names):
            module = sys.modules.get(name)
            # Neither `isinstance` nor `vars`, which would wake lazy modules and proxies.
            if not issubclass(type(module), ModuleType):
                continue
            namespace = ModuleType.__getattribute__(module, "__dict__")
            if self._replaced.keys().isdisjoint(map(id, list(namespace.values()))):
                continue
            for alias, value in list(namespace.items()):
                if id(value) in self._replaced:
                    namespace[alias] = self._latest(value)


def make_wrapper(target: Target, original: Function, name: str) -> Function:
    token = unwrapping.name_being_wrapped.set(name)
    try:
        wrapper = target.wrap(original)
    finally:
        unwrapping.name_being_wrapped.reset(token)
    if target.only_if:
        names = unwrapping.parameter_names(original, name)
        wrapper = _only_if_set(target.only_if, names, original, wrapper)
    return functools.wraps(original)(wrapper)


def _only_if_set(
    paths: list[str], names: list[str], original: Function, wrapper: Function
) -> Function:
    lookups = []
    for parameter, *attributes in (path.split(".") for path in paths):
        position = names.index(parameter) if parameter in names else sys.maxsize
        lookups.append((parameter, position, attributes))

    # This is all that a model without the feature pays, so it calls no other Python function.
    def choose(*args: Any, **kwargs: Any) -> Any:
        chosen = original
        try:
            for parameter, position, attributes in lookups:
                value = args[position] if position < len(args) else kwargs.get(parameter)
                for attribute in attributes:
                    value = getattr(value, attribute, None)
                if value is not None and not (isinstance(value, (int, float)) and not value):
                    chosen = wrapper
        except Exception:  # the wrapper says that it does not understand the call
            chosen = wrapper
        return chosen(*args, **kwargs)

    # torch.compile limits how often it compiles one code object.
    choose.__code__ = choose.__code__.replace(co_name=wrapper.__name__)
    return choose


def _find_innermost(slot: Slot) -> Held:
    """Upstream's function beneath a trainer's wrappers, and the way to put our wrapper there."""
    for held in unwrapping.find_by_name(slot.function, slot.attribute, slot.holder):
        if not unwrapping.is_changed_by_others(held.value):
            if held.value is not slot.function and held.replace is None:
                raise CannotWrap("Other code has wrapped it. Import mcore_fixes before that code.")
            return held
    raise CannotWrap("Other code has replaced it.")
