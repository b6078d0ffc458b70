"""Recording only reads, and an error of its own only ends the recording."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar

from ..engine import settings
from ..engine.log import describe, warn_once

T = TypeVar("T")

has_stopped = False


def stop(reason: str) -> None:
    global has_stopped
    has_stopped = True
    warn_once(f"{settings.RECORD}: recording has stopped, and the job goes on. {reason}", key=stop)


def looking(function: Callable[..., T]) -> Callable[..., T | None]:
    """Inside a compiled or captured graph our work would change the graph, so it is left out."""

    @functools.wraps(function)
    def look(*args: Any, **kwargs: Any) -> T | None:
        import torch

        if torch.compiler.is_compiling() or has_stopped or torch.cuda.is_current_stream_capturing():
            return None
        try:
            with torch.no_grad():
                return function(*args, **kwargs)
        except Exception as error:
            stop(describe(error))
            return None

    return look
