"""Changing what one call sees: an argument, given by position or by name, or an attribute."""

from __future__ import annotations

import inspect
from contextlib import contextmanager
from typing import Any, Iterator, Sequence

from ..engine import layers
from ..fix import Function


def parameter_names(function: Function, name: str | None = None) -> list[str]:
    """Those of upstream's function, also where a trainer has wrapped it."""
    upstream = layers.look_beneath(function, name or function.__name__)
    return list(inspect.signature(upstream).parameters)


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
