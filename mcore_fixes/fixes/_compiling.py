"""Keeping a probe out of what torch.compile compiles."""

from __future__ import annotations

import functools
from typing import Any, cast

from ..engine.gate import F, run_while_tracing
from ..fix import Function


def never_compiled(probe: F) -> F:
    """The probe runs eagerly, breaks no graph, and a graph gets only its result.

    Its arguments and its result have to be constants. A method's `self` may be any object.
    """

    @functools.wraps(probe)
    def eagerly(*args: Any) -> Any:
        return _with_compiler_off(probe)(*args)

    return cast(F, run_while_tracing(eagerly))


@functools.lru_cache(maxsize=None)
def _with_compiler_off(function: Function) -> Function:
    import torch

    eager: Function = torch.compiler.disable(function)
    return eager
