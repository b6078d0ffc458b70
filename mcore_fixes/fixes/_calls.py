"""Changing what one call sees: an argument, given by position or by name, or an attribute."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator


def argument(args: Any, kwargs: Any, index: int, name: str) -> Any:
    return args[index] if index < len(args) else kwargs.get(name)


def replaced(args: Any, kwargs: Any, index: int, name: str, value: Any) -> tuple[Any, Any]:
    if index < len(args):
        return (*args[:index], value, *args[index + 1 :]), kwargs
    return args, {**kwargs, name: value}


@contextmanager
def replacing_attribute(holder: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(holder)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
