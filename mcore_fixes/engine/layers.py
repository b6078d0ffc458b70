"""Seeing through wrappers, ours and other people's, to the functions that they hold.

Trainers wrap with closures, saved globals and saved attributes, mostly without `__wrapped__`. Nor
is that attribute evidence: `functools.wraps` also sets it on outright replacements. So we follow
what a function's code can reach. Whether it really calls what it holds, we cannot see.
"""

from __future__ import annotations

import functools
import inspect
from collections import deque
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable, Iterator, NamedTuple

from .. import projects
from ..fix import Place

MARK = "_mcore_fixes"
MOST_VISITED = 1000
LARGEST_REGISTRY = 100  # of saved functions; a larger container is something else


class Held(NamedTuple):
    value: Any
    rebind: Callable[[Any], None] | None = None  # makes the holder hold another value instead
    names: frozenset[str] = frozenset()  # the attributes that the holder's code may ask it for


def reachable(function: Any, holder: Any = None) -> Iterator[Held]:
    """`function`, then what it holds, nearest first. `holder` is the class or module it is in."""
    queue, seen = deque([Held(function)]), {id(function): function}
    while queue and len(seen) < MOST_VISITED:
        held = queue.popleft()
        yield held
        for inner in _held_by(held, holder):
            if id(inner.value) not in seen:
                seen[id(inner.value)] = inner.value
                queue.append(inner)


def holds(function: Any, wanted: Any, holder: Any = None) -> bool:
    return any(held.value is wanted for held in reachable(function, holder))


def is_ours(function: Any) -> bool:
    """The mark includes the code object, as `functools.wraps` copies marks to other functions."""
    is_plain = type(function) is FunctionType
    return is_plain and vars(function).get(MARK, (None, None))[1] is function.__code__


def is_upstreams(function: Any) -> bool:
    """By its globals, since `functools.wraps` copies `__module__`."""
    is_plain = type(function) is FunctionType
    return is_plain and bool(projects.owner_if_any(function.__globals__.get("__name__", "")))


def is_foreign(function: Any) -> bool:
    """Whether other code has wrapped or replaced it, above our wrappers or beneath them."""
    while is_ours(function):
        function = function.__wrapped__
    return not is_upstreams(function)


def namesakes(function: Any, name: str, holder: Any = None) -> Iterator[Held]:
    """Upstream's function `name` and our wrappers of it, wherever `function` holds them."""
    for held in reachable(function, holder):
        if (is_upstreams(held.value) or is_ours(held.value)) and held.value.__name__ == name:
            yield held


def takes(function: Any, place: Place, holder: Any = None) -> bool:
    """Whether upstream's function in it, or else `function` itself, has those parameters."""
    if not place.positional and not place.keywords:
        return True
    own = next(namesakes(function, place.name.rpartition(".")[2], holder), Held(function))
    positional, keywords = _parameters(own.value)
    leading = positional[: len(place.positional)]
    return leading == place.positional and keywords.issuperset(place.keywords)


def _parameters(function: Any) -> tuple[list[str], set[str]]:
    """The names of those that may be positional, and of the keyword-only ones."""
    function = inspect.unwrap(function)
    if type(function) is FunctionType:  # `signature` takes ten times as long, in every import
        code = function.__code__
        names, count = code.co_varnames, code.co_argcount
        return list(names[code.co_posonlyargcount : count]), set(
            names[count:][: code.co_kwonlyargcount]
        )
    found = inspect.signature(function).parameters.values()
    return (
        [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD],
        {p.name for p in found if p.kind is p.KEYWORD_ONLY},
    )


def _held_by(held: Held, holder: Any) -> Iterator[Held]:
    # By `type` and `getattr_static` throughout, which wake no lazy module and no proxy.
    value, _, names = held
    kind = type(value)
    if kind is FunctionType:
        yield from _held_by_function(value, holder)
    elif kind in (staticmethod, classmethod):
        yield Held(value.__func__)
    elif kind is MethodType:
        yield Held(value.__func__)
        yield Held(value.__self__, None, _names_in(value.__func__))
    elif kind in (functools.partial, functools.partialmethod):
        yield from map(Held, (value.func, *value.args, *value.keywords.values()))
    elif kind in (dict, list, tuple):
        if len(value) <= LARGEST_REGISTRY:
            for key in list(value) if kind is dict else range(len(value)):
                rebind = None if kind is tuple else functools.partial(value.__setitem__, key)
                yield Held(value[key], rebind, names)
    elif any(base.__name__ == "_FunctionWrapperBase" for base in kind.__mro__):  # wrapt's
        yield Held(value.__wrapped__, functools.partial(setattr, value, "__wrapped__"))
    else:
        if callable(value) and not issubclass(kind, (type, ModuleType)):
            call = inspect.getattr_static(kind, "__call__")
            names |= _names_in(call) if type(call) is FunctionType else {"__wrapped__"}
        yield from _attributes(value, names)


def _held_by_function(function: Any, holder: Any) -> Iterator[Held]:
    # Upstream's decorators and our wrappers are closures that say what they wrap. All else that
    # they hold would lead everywhere.
    is_known = is_upstreams(function) or is_ours(function)
    names = frozenset() if is_known else _names_in(function)
    for cell in function.__closure__ or ():
        try:
            contents = cell.cell_contents
        except ValueError:  # an empty cell
            continue
        if not is_known or contents is vars(function).get("__wrapped__", contents):
            yield Held(contents, functools.partial(setattr, cell, "cell_contents"), names)
    if not is_known:
        found = function.__globals__
        for name in sorted(names & found.keys()):
            yield Held(found[name], functools.partial(found.__setitem__, name), names)
        for index, default in enumerate(function.__defaults__ or ()):
            yield Held(default, functools.partial(_set_default, function, index), names)
        yield Held(function.__kwdefaults__, None, names)
        yield from _attributes(function, names)
        yield from _attributes(holder, names)  # as in `self._original_init(...)`


def _set_default(function: Any, index: int, value: Any) -> None:
    old = function.__defaults__
    function.__defaults__ = (*old[:index], value, *old[index + 1 :])


def _attributes(value: Any, names: frozenset[str]) -> Iterator[Held]:
    for name in sorted(names):
        found = inspect.getattr_static(value, name, None)
        if found is not None:
            yield Held(found, functools.partial(setattr, value, name), names)


def _names_in(function: Any) -> frozenset[str]:
    codes = [function.__code__] if type(function) is FunctionType else []
    for code in codes:  # grows by the functions defined inside
        codes.extend(constant for constant in code.co_consts if type(constant) is CodeType)
    return frozenset(name for code in codes for name in code.co_names)
