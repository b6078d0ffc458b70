"""Running a rooted collective on contiguous stand-ins for the caller's views."""

from __future__ import annotations

import weakref
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Function
from .._backends import is_gloo
from .._tensors import needs_copy

# By handle: the future that is done only once the views are written.
futures: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def with_contiguous_buffers(
    original: Function, fix_id: str, list_name: str, writes_the_list: bool
) -> Function:
    """Wrap a collective `(tensor, <list_name>, root, group, async_op)`."""

    @inspection(fix_id)
    def to_replace(tensors: list[Any], group: Any) -> list[int]:
        views = [index for index, tensor in enumerate(tensors) if needs_copy(tensor)]
        if views and writes_the_list and is_gloo(group, tensors[views[0]]):
            return [index for index in views if index == 0]  # gloo fills a list's views itself
        return views

    def collective(*args: Any, **kwargs: Any) -> Any:
        given = {**kwargs, **dict(zip(("tensor", list_name), args))}
        group = args[3] if len(args) > 3 else kwargs.get("group")
        listed = given.get(list_name)
        views: list[Any] = [given.get("tensor"), *(listed if isinstance(listed, list) else ())]
        replaced = to_replace(views, group)
        if not replaced or not acts(
            fix_id, "got a non-contiguous tensor; communicated through a contiguous copy"
        ):
            return original(*args, **kwargs)

        # Outputs are copied too, so a call that writes nothing leaves their values as they were.
        buffers = [v.detach().contiguous() if i in replaced else v for i, v in enumerate(views)]
        given["tensor"] = buffers[0]
        if isinstance(listed, list):
            given[list_name] = buffers[1:]
        leading = [given.pop(name) for name in ("tensor", list_name)[: len(args)]]
        work = original(*leading, *args[2:], **given)
        written = [(views[i], buffers[i]) for i in replaced if (i > 0) == writes_the_list]
        if work is not None and is_gloo(group, views[replaced[0]]):
            if written:
                _write_back_when_done(work, written)
        else:
            if work is not None and written:
                work.wait()  # on NCCL this only orders the streams
            _write_back(written)
        if work is not None:
            weakref.finalize(work, id, buffers)  # they have to outlive the operation
        return work

    return collective


def _write_back(written: list[tuple[Any, Any]]) -> None:
    import torch

    # Like the collective itself: past autograd and its version counter, and to inference tensors.
    with torch.inference_mode():
        for view, buffer in written:
            view.data.copy_(buffer)


def _write_back_when_done(work: Any, written: list[tuple[Any, Any]]) -> None:
    """gloo runs a future's callbacks before the work counts as finished."""

    def finish(future: Any) -> Any:
        import torch

        future.value()  # raises the operation's error, if it had one
        _write_back(written)
        for view, _ in written:
            if view.is_cuda:  # a callback has a stream of its own, for which nobody waits
                torch.cuda.current_stream(view.device).synchronize()
        return [view for view, _ in written]

    futures[work] = work.get_future().then(finish)
