"""Running `gather` or `scatter` on contiguous copies of the caller's views."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ...engine.gate import never_raises, should_fix
from ...fix import Function
from .._backends import is_gloo
from .._calls import Arguments
from .._tensors import is_noncontiguous, keep_alive

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup, Work
    from torch.futures import Future

# By the handle of an operation on gloo: the future that is done only once the views are written.
futures: weakref.WeakKeyDictionary[Work, Future[list[Tensor]]] = weakref.WeakKeyDictionary()


class Collective(NamedTuple):
    """A function of the form `(tensor, list of tensors, root, group, async_op)`."""

    fix_id: str
    list_name: str
    writes_the_list: bool  # or else it writes the tensor
    # Whether gloo is right with a view as it is. Its argument says if the view is in the list.
    gloo_takes_view: Callable[[bool], bool]


class Copy(NamedTuple):
    view: Tensor
    buffer: Tensor


def with_contiguous_copies(original: Function, collective: Collective) -> Function:
    message = (
        f"torch.distributed.{original.__name__} was given a non-contiguous tensor, which it would "
        "scramble. The fix communicates through a contiguous copy."
    )

    @never_raises(collective.fix_id)
    def needs_copy(value: Any, group: ProcessGroup | None, is_listed: bool) -> bool:
        if not is_noncontiguous(value):
            return False
        return not (is_gloo(group, value) and collective.gloo_takes_view(is_listed))

    def communicate(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(("tensor", collective.list_name, "root", "group"), args, kwargs)
        tensor, listed = arguments.get("tensor"), arguments.get(collective.list_name)
        listed = listed if isinstance(listed, list) else []
        group = arguments.get("group")
        copies_tensor = needs_copy(tensor, group, is_listed=False)
        indices = [i for i, each in enumerate(listed) if needs_copy(each, group, is_listed=True)]
        if not (copies_tensor or indices) or not should_fix(collective.fix_id, message):
            return original(*args, **kwargs)

        # Outputs are copied too, so a call that writes nothing leaves their values as they were.
        of_tensor = [_copy(tensor)] if copies_tensor else []
        of_list = {index: _copy(listed[index]) for index in indices}
        if of_tensor:
            arguments["tensor"] = of_tensor[0].buffer
        if of_list:
            buffers = [of_list[i].buffer if i in of_list else each for i, each in enumerate(listed)]
            arguments[collective.list_name] = buffers
        work = arguments.pass_to(original)
        _write_back_after(
            work, list(of_list.values()) if collective.writes_the_list else of_tensor, group
        )
        if work is not None:
            keep_alive([*of_tensor, *of_list.values()], work)
        return work

    return communicate


def _copy(view: Tensor) -> Copy:
    return Copy(view, view.detach().contiguous())


def _write_back_after(work: Work | None, outputs: list[Copy], group: ProcessGroup | None) -> None:
    if not outputs:
        return
    if work is None:
        _write_back(outputs)
    elif is_gloo(group, outputs[0].view):
        # gloo runs a future's callbacks before the work counts as finished.
        futures[work] = work.get_future().then(lambda done: _write_back_in_callback(done, outputs))
    else:
        work.wait()  # on NCCL this only orders the streams
        _write_back(outputs)


def _write_back(outputs: list[Copy]) -> None:
    import torch

    # Like the collective itself: past autograd and its version counter, and to inference tensors.
    with torch.inference_mode():
        for view, buffer in outputs:
            view.data.copy_(buffer)


def _write_back_in_callback(done: Future[Any], outputs: list[Copy]) -> list[Tensor]:
    import torch

    done.value()  # raises the operation's error, if it had one
    _write_back(outputs)
    views = [output.view for output in outputs]
    for view in views:
        if view.is_cuda:  # a callback has a stream of its own, for which nobody waits
            torch.cuda.current_stream(view.device).synchronize()
    return views
