"""Giving a recomputed call what its first pass had. Fixes register what they need carried over."""

from __future__ import annotations

from typing import Any, Callable

from ..fix import Function, Target
from ._upstream import TE_LAYERS

# Each gets the function that is being checkpointed, and returns it or what to run in its place.
_binders: dict[str, Callable[[Function], Function]] = {}


def register(fix_id: str, bind: Callable[[Function], Function]) -> list[Target]:
    _binders[fix_id] = bind
    return _TARGETS


def wrap(original: Function) -> Function:
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        if not (args and callable(args[0])):
            return original(*args, **kwargs)
        function = args[0]
        for bind in _binders.values():
            function = bind(function)
        return original(function, *args[1:], **kwargs)

    return checkpoint


_TARGETS = [
    Target(
        wrap,
        "megatron.core.tensor_parallel.random:checkpoint(function)",
        "megatron.core.activation_policy.recompute.checkpointing:checkpoint(function)",
        innermost=True,
    ),
    Target(wrap, f"{TE_LAYERS}:te_checkpoint(forward_func)", optional=True, innermost=True),
]
