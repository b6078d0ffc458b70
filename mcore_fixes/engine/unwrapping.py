"""Seeing through stacked wrappers, ours and a trainer's, to the functions that they hold.

Trainers wrap with closures, saved globals and saved attributes, mostly without `__wrapped__`. Nor
is that attribute evidence: `functools.wraps` also sets it on outright replacements. So we follow
what a function's code can reach. Whether it really calls what it holds, we cannot see.
"""

from __future__ import annotations

import functools
import inspect
from collections import deque
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Callable, Iterator, NamedTuple

from .. import projects
from ..fix import Function, Location

MARK = "_mcore_fixes"  # the attribute of our wrappers that holds their Mark
MOST_VISITED = 1000
LARGEST_REGISTRY = 100  # of saved functions; a larger container is something else


class Mark(NamedTuple):
    made_by: str  # the name of the `wrap` function
    code: CodeType  # the wrapper's own, because `functools.wraps` copies marks to other functions


class Slot(NamedTuple):
    """An attribute of a module or a class, and the function in it."""

    holder: Any
    attribute: str
    function: Any  # None if there is no such attribute
    is_static: bool


class Held(NamedTuple):
    """A value that a wrapper holds."""

    value: Any
    replace: Callable[[Any], None] | None = None  # makes the wrapper hold another value instead
    names: frozenset[str] = frozenset()  # the attributes that the wrapper's code may ask it for


def find_slot(module: ModuleType, location: Location) -> Slot:
    """Reads `vars`: a deprecated module's `__getattr__` forwards to another module's function."""
    class_name, _, attribute = location.name.rpartition(".")
    holder = vars(module).get(class_name) if class_name else module
    value = getattr(holder, "__dict__", {}).get(attribute)
    if type(value) is staticmethod:
        return Slot(holder, attribute, value.__func__, is_static=True)
    return Slot(holder, attribute, value, is_static=False)


def is_importing(module: ModuleType) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False) is True


def walk(function: object, holder: object = None) -> Iterator[Held]:
    """`function`, then what it holds, nearest first. `holder` is the class or module it is in."""
    queue = deque([Held(function)])
    seen = {id(function): function}  # with the values, so that no id is used again
    while queue and len(seen) < MOST_VISITED:
        held = queue.popleft()
        yield held
        for inner in _held_by(held, holder):
            if id(inner.value) not in seen:
                seen[id(inner.value)] = inner.value
                queue.append(inner)


def contains(function: object, wanted: object, holder: object = None) -> bool:
    return any(held.value is wanted for held in walk(function, holder))


def read_mark(function: object) -> Mark | None:
    """The mark of one of our wrappers, and None for all else."""
    if type(function) is not FunctionType or MARK not in vars(function):
        return None
    mark = Mark(*vars(function)[MARK])  # an earlier import of the plugin had its own class
    return mark if mark.code is function.__code__ else None


def is_our_wrapper(function: object) -> bool:
    return read_mark(function) is not None


def is_from_upstream(function: object) -> bool:
    """Goes by the function's globals, because `functools.wraps` copies `__module__`."""
    if type(function) is not FunctionType:
        return False
    return projects.owner_if_any(function.__globals__.get("__name__", "")) is not None


def is_changed_by_others(function: Any) -> bool:
    """Whether a trainer has wrapped or replaced it, above our wrappers or beneath them."""
    while is_our_wrapper(function):
        function = function.__wrapped__
    return not is_from_upstream(function)


def find_by_name(function: object, name: str, holder: object = None) -> Iterator[Held]:
    """Upstream's function of that name, and our wrappers of it, wherever `function` holds them."""
    for held in walk(function, holder):
        is_known = is_from_upstream(held.value) or is_our_wrapper(held.value)
        if is_known and held.value.__name__ == name:
            yield held


def look_beneath(function: Function, name: str, holder: object = None) -> Function:
    """Upstream's function `name` beneath a trainer's wrappers, or else `function` itself."""
    found: Function = next(find_by_name(function, name, holder), Held(function)).value
    return found


# While a fix makes its wrapper. A trainer's wrapper beneath it can have any name.
name_being_wrapped: ContextVar[str] = ContextVar("name_being_wrapped", default="")


def parameter_names(function: Function, name: str | None = None) -> list[str]:
    """Those of upstream's function, also where a trainer has wrapped it."""
    name = name or name_being_wrapped.get() or function.__name__
    return list(inspect.signature(look_beneath(function, name)).parameters)


def has_parameters(function: Function, location: Location, holder: object = None) -> bool:
    """Whether upstream's function takes the parameters that the location lists."""
    if not location.positional and not location.keywords:
        return True
    upstream = inspect.unwrap(look_beneath(function, location.name.rpartition(".")[2], holder))
    parameters = inspect.signature(upstream).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    has_positional = positional[: len(location.positional)] == location.positional
    return has_positional and keywords.issuperset(location.keywords)


def _held_by(held: Held, holder: object) -> Iterator[Held]:
    # By `type` and `getattr_static` throughout, which wake no lazy module and no proxy.
    value, names = held.value, held.names
    kind = type(value)
    if kind is FunctionType:
        yield from _held_by_function(value, holder)
    elif kind in (staticmethod, classmethod):
        yield Held(value.__func__)
    elif kind is MethodType:
        yield Held(value.__func__)
        yield Held(value.__self__, None, _names_used_by(value.__func__))
    elif kind in (functools.partial, functools.partialmethod):
        yield from map(Held, (value.func, *value.args, *value.keywords.values()))
    elif kind in (dict, list, tuple):
        if len(value) <= LARGEST_REGISTRY:
            keys = list(value) if kind is dict else range(len(value))
            for key in keys:
                replace = None if kind is tuple else functools.partial(value.__setitem__, key)
                yield Held(value[key], replace, names)
    elif any(base.__name__ == "_FunctionWrapperBase" for base in kind.__mro__):  # from wrapt
        yield Held(value.__wrapped__, functools.partial(setattr, value, "__wrapped__"))
    else:
        if callable(value) and not issubclass(kind, (type, ModuleType)):
            call = inspect.getattr_static(kind, "__call__")
            names |= _names_used_by(call) if type(call) is FunctionType else {"__wrapped__"}
        yield from _attributes(value, names)


def _held_by_function(function: FunctionType, holder: object) -> Iterator[Held]:
    # Upstream's decorators and our wrappers are closures that say what they wrap. All else that
    # they hold would lead everywhere.
    is_known = is_from_upstream(function) or is_our_wrapper(function)
    names = frozenset() if is_known else _names_used_by(function)
    for cell in function.__closure__ or ():
        try:
            contents = cell.cell_contents
        except ValueError:  # an empty cell
            continue
        if not is_known or contents is vars(function).get("__wrapped__", contents):
            yield Held(contents, functools.partial(setattr, cell, "cell_contents"), names)
    if is_known:
        return
    namespace = function.__globals__
    for name in sorted(names & namespace.keys()):
        yield Held(namespace[name], functools.partial(namespace.__setitem__, name), names)
    for index, default in enumerate(function.__defaults__ or ()):
        yield Held(default, functools.partial(_set_default, function, index), names)
    yield Held(function.__kwdefaults__, None, names)
    yield from _attributes(function, names)
    yield from _attributes(holder, names)  # as in `self._original_init(...)`


def _set_default(function: FunctionType, index: int, value: object) -> None:
    defaults = list(function.__defaults__ or ())
    defaults[index] = value
    function.__defaults__ = tuple(defaults)


def _attributes(value: object, names: frozenset[str]) -> Iterator[Held]:
    for name in sorted(names):
        found = inspect.getattr_static(value, name, None)
        if found is not None:
            yield Held(found, functools.partial(setattr, value, name), names)


def _names_used_by(function: object) -> frozenset[str]:
    return _names_in(function.__code__) if type(function) is FunctionType else frozenset()


def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code uses, with those of functions defined inside."""
    inner = [_names_in(constant) for constant in code.co_consts if type(constant) is CodeType]
    return frozenset(code.co_names).union(*inner)
