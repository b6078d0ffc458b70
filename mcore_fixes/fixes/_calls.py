"""Changing what one call sees: an argument, an attribute, or a fix's own state.

State that belongs to one call is a ContextVar, which is set `during` that call. State that belongs
to a model is an attribute of the model, so that it ends with it.
"""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Sequence, TypeVar

from ..engine.unwrapping import parameter_names as parameter_names
from ..fix import Function

T = TypeVar("T")


class Arguments:
    """A call's arguments by name, however each was passed. They are passed on as they came.

    arguments = Arguments(("tensor", "group"), args, kwargs)
    arguments["tensor"] = arguments.get("tensor").contiguous()
    return arguments.pass_to(original)
    """

    def __init__(self, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._positional_names = list(names[: len(args)])
        self._args = list(args)
        self._kwargs = dict(kwargs)

    def get(self, name: str) -> Any:
        """None for an argument that was left out."""
        if name in self._positional_names:
            return self._args[self._positional_names.index(name)]
        return self._kwargs.get(name)

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._positional_names:
            self._args[self._positional_names.index(name)] = value
        else:
            self._kwargs[name] = value

    def by_name(self) -> dict[str, Any]:
        return {**dict(zip(self._positional_names, self._args)), **self._kwargs}

    def pass_to(self, function: Function) -> Any:
        return function(*self._args, **self._kwargs)


@contextmanager
def replacing_attribute(holder: object, name: str, value: object) -> Iterator[None]:
    """For the length of the block. The attribute may come from the holder's class."""
    attributes = vars(holder)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def during(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def list_modules(chunk: Any, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """A chunk's modules of one kind. Only the first call walks the model, so this suits a step."""
    found = vars(chunk).setdefault("_mcore_fixes_modules", {})
    if is_wanted.__name__ not in found:
        found[is_wanted.__name__] = [m for m in chunk.modules() if m is not chunk and is_wanted(m)]
    return [*found[is_wanted.__name__], *filter(is_wanted, [chunk])]
