"""A short last batch, packed sequences or a wrong `seq_length` hang a pipeline or corrupt it.

The next stage posts a buffer of the configured shape, and nothing checks the message against
it. We raise on the sender instead, or warn where we cannot be sure what the receiver posts. A
send-only call is not told that shape, so we note it as the schedule works it out. Sends that are
not the schedule's own go unchecked.
"""

from __future__ import annotations

import inspect
import math
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Optional, Sequence

from ...engine import registry, unwrapping
from ...engine.gate import never_raises, should_fix, warn_skipped
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import during
from .._upstream import SCHEDULES
from ._messages import COMMUNICATE, P2P

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

ID = "pipeline-shape"
MESSAGE = (
    "A pipeline message does not fit the buffer that the next stage posts. The fix raises an error "
    "instead of sending it."
)
MAY_NOT_FIT = (
    "A pipeline message may not fit the buffer that the next stage posts. The fix sent it all the "
    "same, because that may be meant."
)
PIPELINING = f"{SCHEDULES}:forward_backward_pipelining"
# How the names of the functions begin in which a trainer can alter a message's shape.
SHAPING_FUNCTIONS = ("get_tensor_shapes", "_communicate", "send_", "recv_")

Shape = Optional[Sequence[int]]


@dataclass
class ScheduleRun:
    arguments: dict[str, Any]
    is_interleaved: bool  # that schedule has one shape, and passes it to every call
    send_shapes: Sequence[Shape] | None = ()  # the other schedule's, one for each output
    sent: int = 0  # how many of those outputs have gone for this microbatch


# None outside Megatron's schedules, and inside the model's own code.
_run: ContextVar[ScheduleRun | None] = ContextVar(ID, default=None)


def wrap_interleaved(original: Function) -> Function:
    return wrap_schedule(original, is_interleaved=True)


def wrap_schedule(original: Function, is_interleaved: bool = False) -> Function:
    def schedule(*args: Any, **kwargs: Any) -> Any:
        run = ScheduleRun(kwargs, is_interleaved)
        adjust = kwargs.get("adjust_tensor_shapes_fn")
        if adjust is not None:
            kwargs["adjust_tensor_shapes_fn"] = partial(_adjust_and_note_shapes, adjust, run)
        with during(_run, run):
            return original(*args, **kwargs)

    return schedule


def _adjust_and_note_shapes(adjust: Function, run: ScheduleRun, *args: Any, **kwargs: Any) -> Any:
    adjusted = adjust(*args, **kwargs)
    run.send_shapes = _read_send_shapes(adjusted)
    return adjusted


@never_raises(ID)
def _read_send_shapes(adjusted: tuple[Any, Any]) -> Sequence[Shape]:
    _, send_shapes = adjusted
    is_one_shape = not send_shapes or isinstance(send_shapes[0], int)
    return [send_shapes] if is_one_shape else list(send_shapes)


def wrap_get_tensor_shapes(original: Function) -> Function:
    def get_tensor_shapes(*args: Any, **kwargs: Any) -> Any:
        shapes = original(*args, **kwargs)
        run = _run.get()
        if run:
            run.send_shapes = shapes  # the schedule asks for the shapes to send last
        return shapes

    return get_tensor_shapes


def wrap_forward_step(original: Function) -> Function:
    def forward_step(*args: Any, **kwargs: Any) -> Any:
        run = _run.get()
        if run:
            run.sent = 0
        token = _run.set(None)
        try:
            return original(*args, **kwargs)
        finally:
            _run.reset(token)

    return forward_step


def wrap_communicate(original: Function) -> Function:
    def _communicate(*args: Any, **kwargs: Any) -> Any:
        registry.entered.add(__name__)
        run, tensor = _run.get(), kwargs.get("tensor_send_next")
        if run and tensor is not None:
            communicator = args[0] if args else None  # a method from 0.14
            misfit = _describe_sure_misfit(tensor, run, communicator, kwargs)
            if misfit and should_fix(ID, MESSAGE):
                raise RuntimeError(
                    f"{misfit} Pass the schedule the seq_length and micro_batch_size of the data, "
                    f"or set variable_seq_lengths=True if they vary. (mcore-fixes: {ID})"
                )
        return original(*args, **kwargs)

    return _communicate


@never_raises(ID)
def _describe_sure_misfit(
    tensor: Tensor, run: ScheduleRun, communicator: P2PCommunicator | None, kwargs: dict[str, Any]
) -> str | None:
    from megatron.core import parallel_state

    posted = kwargs["tensor_shape"] if run.is_interleaved else _take_next_send_shape(run)
    if not posted or _squeeze(tensor.shape) == _squeeze(posted):
        return None  # every value lands in its place
    config = communicator.config if communicator else kwargs["config"]
    if config.variable_seq_lengths or getattr(config, "mtp_standalone", False):
        return None  # the stages exchange their shapes
    if communicator:
        outermost = run.arguments.get("p2p_communicator") or communicator
        if type(outermost) is not sys.modules[P2P].P2PCommunicator:
            return None  # a communicator of another class may post other shapes than it is told
        stage = communicator.pp_group.rank()
    else:
        stage = parallel_state.get_pipeline_model_parallel_rank()

    misfit = (
        f"Pipeline stage {stage} produced shape {tuple(tensor.shape)}, but the next stage posts a "
        f"buffer of shape {tuple(posted)}."
    )
    holders = sys.modules[SCHEDULES], sys.modules[P2P], communicator
    if _may_be_meant(tensor, posted, run) or any(map(_may_reshape_messages, holders)):
        warn_skipped(ID, MAY_NOT_FIT, misfit)
        return None
    return misfit


def _take_next_send_shape(run: ScheduleRun) -> Shape:
    shapes = [shape for shape in run.send_shapes or () if shape is not None]
    run.sent += 1
    return shapes[run.sent - 1] if run.sent <= len(shapes) else None


def _squeeze(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _may_be_meant(tensor: Tensor, posted: Sequence[int], run: ScheduleRun) -> bool:
    """A gradient has to have its tensor's shape. Where none comes back, a run is freer."""
    is_forward_only = run.arguments.get("forward_only")
    if is_forward_only and run.arguments.get("adjust_tensor_shapes_fn"):
        return True  # nothing then uses the shapes to send, so they need not be the receiver's
    gets_no_gradient = is_forward_only or not tensor.requires_grad
    return gets_no_gradient and tensor.numel() == math.prod(posted)


def _may_reshape_messages(holder: object) -> bool:
    """Whether a trainer has wrapped or replaced a function that decides a message's shape."""
    names = [name for name in dir(holder) if name.startswith(SHAPING_FUNCTIONS)]
    return any(unwrapping.is_changed_by_others(inspect.getattr_static(holder, n)) for n in names)


FIX = Fix(
    id=ID,
    damage=Damage.HANG,
    symptom="A pipeline hangs or passes on garbage after a short batch or with packed sequences",
    example="At PP=2, a stage outputs shape (2, 1, 4) where the next one posts (2, 2, 4), and "
    "sends it. It should raise an error that names both shapes.",
    checkpoints="A job that hung or aborted has left sound checkpoints. If it ran on, they "
    "still load, but hold weights trained on misread activations.",
    affected={"megatron-core": Releases("0.5")},
    triggers=[
        When(
            "pipeline_model_parallel_size > 1 and not variable_seq_lengths",
            only_if="a batch has another shape than the configured one",
        )
    ],
    check_finds=("gradient",),
    targets=[
        Target(wrap_communicate, *COMMUNICATE, runs_in="MegatronModule"),
        Target(wrap_interleaved, f"{PIPELINING}_with_interleaving(*, forward_only)"),
        Target(wrap_schedule, f"{PIPELINING}_without_interleaving(*, forward_only)"),
        Target(wrap_get_tensor_shapes, f"{SCHEDULES}:get_tensor_shapes()"),
        Target(wrap_forward_step, f"{SCHEDULES}:forward_step()"),
    ],
    every_rank=False,
)
