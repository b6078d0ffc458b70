"""Probes: running upstream's function once on a tiny input, to see whether it has the bug."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar
from weakref import WeakKeyDictionary

from ..engine.gate import never_raises, run_while_tracing

T = TypeVar("T")


def probe(fix_id: str) -> Callable[[Callable[..., T]], Callable[..., T | None]]:
    """Decorates a probe, which then runs once for each set of positional arguments.

    The first is what it probes, such as a function or a layer, and the results end with that.
    It runs eagerly, and a compiled graph gets only its result, so there the arguments have to be
    constants. The result is None if the probe raises. It is also None for the fix's own wrapper if
    the probe runs into that, so that the wrapper passes the call on.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T | None]:
        results: WeakKeyDictionary[object, dict[object, T | None]] = WeakKeyDictionary()

        @functools.wraps(function)
        def run_once(subject: object, *case: Any, **others: Any) -> T | None:
            known = results.setdefault(subject, {})
            if case not in known:
                import torch

                known[case] = None
                eagerly = torch.compiler.disable(never_raises(fix_id)(function))
                # Around a layer, other hooks would recompute or offload what the probe saves.
                no_hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
                with no_hooks, torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                    known[case] = eagerly(subject, *case, **others)
            return known[case]

        return run_while_tracing(run_once)

    return decorate
