"""Ways for a fix to tell faulty code from fixed code, which version numbers cannot."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any

from .fix import CannotWrap, Function


def mentions(function: Function, name: str) -> bool:
    """Whether the function's own code uses a global or an attribute called `name`."""
    return name in inspect.unwrap(function).__code__.co_names


class Dummy:
    """Stands for any object in a dry run. Calling it records the call; branching on it raises."""

    def __init__(self, name: str, calls: list[Dummy]) -> None:
        self.dummy_name = name
        self.dummy_calls = calls
        self.args: tuple[Any, ...] = ()  # of the call that returned this
        self.returned: Dummy | None = None  # by the last call of this

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, Dummy(name, self.dummy_calls))

    def __call__(self, *args: Any, **kwargs: Any) -> Dummy:
        call = self.returned = Dummy(self.dummy_name, self.dummy_calls)
        call.args = (*args, *kwargs.values())
        self.dummy_calls.append(call)
        return call

    def __iter__(self) -> Any:
        return iter(())

    def __bool__(self) -> bool:
        raise CannotWrap(f"it depends on {self.dummy_name}")

    def __eq__(self, other: object) -> bool:
        return self is other or bool(self)

    __hash__ = object.__hash__


def dry_run(function: Function, calls: list[Dummy], /, **arguments: Any) -> Any:
    """Run the function's own code with a `Dummy` for each global and each argument not given.

    It can reach nothing real: it has no imports, and of the built-ins only `len`. Its calls are
    appended to `calls`. Raises `CannotWrap` if the code needs more than that.
    """
    if type(function) is not FunctionType or function.__closure__:
        raise CannotWrap("other code has wrapped it")
    code = function.__code__
    world: dict[str, Any] = {name: Dummy(name, calls) for name in code.co_names}
    world.update(len=len, __builtins__={})
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    given = {name: arguments.get(name, Dummy(name, calls)) for name in parameters}
    try:
        return FunctionType(code, world)(**given)
    except Exception as error:
        raise CannotWrap(f"its code is not one that we know ({error})") from error
