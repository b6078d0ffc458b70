"""Running a rooted collective on contiguous stand-ins for the caller's views."""

from __future__ import annotations

from typing import Any

from ..fix import Function
from ..log import announce
from ._shared import PendingWork, needs_copy


def with_contiguous_buffers(
    original: Function, fix_id: str, list_name: str, output: str
) -> Function:
    """Wrap a collective `(tensor, <list_name>, ...)` that writes to the argument `output`."""

    def collective(*args: Any, **kwargs: Any) -> Any:
        given = {**kwargs, **dict(zip(("tensor", list_name), args))}
        tensor, listed = given.get("tensor"), given.get(list_name)
        views: list[Any] = [tensor, *listed] if isinstance(listed, list) else [tensor]
        if not any(map(needs_copy, views)):
            return original(*args, **kwargs)

        announce(fix_id, "got a non-contiguous tensor; communicated through a contiguous copy")
        # Outputs are copied too, so a call that writes nothing leaves their values as they were.
        buffers = [view.detach().contiguous() if needs_copy(view) else view for view in views]
        given["tensor"] = buffers[0]
        if isinstance(listed, list):
            given[list_name] = buffers[1:]
        leading = [given.pop(name) for name in ("tensor", list_name)[: len(args)]]
        work = original(*leading, *args[2:], **given)

        def write_back() -> None:
            import torch

            written = slice(1) if output == "tensor" else slice(1, None)
            # Like the collective itself, write past autograd, and to inference tensors too.
            with torch.inference_mode():
                for view, buffer in zip(views[written], buffers[written]):
                    if buffer is not view:
                        view.copy_(buffer)

        if work is not None:
            return PendingWork(work, buffers, write_back)
        write_back()
        return None

    return collective
