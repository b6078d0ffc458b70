"""Probes: running upstream's function once on a tiny input, to see whether it has the bug."""

from __future__ import annotations

import functools
from typing import Any, Callable, Hashable, TypeVar

from ..engine.gate import never_raises, run_while_tracing

T = TypeVar("T")


def probe(fix_id: str) -> Callable[[Callable[..., T]], Callable[..., T | None]]:
    """Decorates a probe, which then runs once for each set of arguments.

    It runs eagerly, and a compiled graph gets only its result, so the arguments and the result have
    to be constants. The result is None if the probe raises. It is also None for the fix's own
    wrapper if the probe runs into that, so the wrapper passes the call on.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T | None]:
        results: dict[Hashable, T | None] = {}

        @functools.wraps(function)
        def run_once(*args: Any) -> T | None:
            if args not in results:
                import torch

                results[args] = None
                with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                    results[args] = torch.compiler.disable(never_raises(fix_id)(function))(*args)
            return results[args]

        return run_while_tracing(run_once)

    return decorate
