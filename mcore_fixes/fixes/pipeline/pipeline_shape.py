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
import threading
from typing import Any

from ...engine import layers
from ...engine.gate import acts, inspection, stand_back
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import SCHEDULES
from ._messages import COMMUNICATE, P2P

ID = "pipeline-shape"
PIPELINING = f"{SCHEDULES}:forward_backward_pipelining"
SHAPING = (
    "get_tensor_shapes",
    "_communicate",
    "send_",
    "recv_",
)  # functions that can alter a shape


class _Run(threading.local):
    checking = False  # in one of Megatron's schedules, and outside the model's own code
    arguments: Any = None  # of that schedule
    interleaved = False  # that schedule has one shape, and passes it to every call
    shapes: Any = ()  # the other schedule's shapes, one for each output of the stage
    sent = 0  # how many of those have gone for this microbatch


run = _Run()


def _schedule(original: Function, interleaved: bool) -> Function:
    def adjusting(adjust: Function) -> Function:
        def adjust_tensor_shapes(*args: Any, **kwargs: Any) -> Any:
            adjusted = adjust(*args, **kwargs)
            run.shapes = _shapes_to_send(adjusted)
            return adjusted

        return adjust_tensor_shapes

    def schedule(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("adjust_tensor_shapes_fn") is not None:
            kwargs["adjust_tensor_shapes_fn"] = adjusting(kwargs["adjust_tensor_shapes_fn"])
        outer = dict(vars(run))
        vars(run).update(checking=True, arguments=kwargs, interleaved=interleaved, shapes=())
        try:
            return original(*args, **kwargs)
        finally:
            vars(run).clear()
            vars(run).update(outer)

    return schedule


def wrap_interleaved(original: Function) -> Function:
    return _schedule(original, interleaved=True)


def wrap_1f1b(original: Function) -> Function:
    return _schedule(original, interleaved=False)


@inspection(ID)
def _shapes_to_send(adjusted: Any) -> Any:
    to_send = adjusted[1]
    return [to_send] if not to_send or isinstance(to_send[0], int) else to_send


def wrap_get_tensor_shapes(original: Function) -> Function:
    def get_tensor_shapes(*args: Any, **kwargs: Any) -> Any:
        shapes = original(*args, **kwargs)
        if run.checking:
            run.shapes = shapes  # the schedule asks for the shapes to send last
        return shapes

    return get_tensor_shapes


def wrap_forward_step(original: Function) -> Function:
    def forward_step(*args: Any, **kwargs: Any) -> Any:
        checking, run.checking = run.checking, False
        try:
            return original(*args, **kwargs)
        finally:
            run.checking, run.sent = checking, 0

    return forward_step


def wrap_communicate(original: Function) -> Function:
    def _communicate(*args: Any, **kwargs: Any) -> Any:
        if run.checking and kwargs.get("tensor_send_next") is not None:
            misfit = _sure_misfit(kwargs["tensor_send_next"], args[0] if args else None, kwargs)
            if misfit and acts(ID, "a message does not fit the next stage's buffer; refused it"):
                raise RuntimeError(
                    f"{misfit} Pass the schedule the seq_length and micro_batch_size of the data, "
                    f"or set variable_seq_lengths=True if they vary. (mcore-fixes: {ID})"
                )
        return original(*args, **kwargs)

    return _communicate


@inspection(ID)
def _sure_misfit(tensor: Any, communicator: Any, kwargs: Any) -> str | None:
    if run.interleaved:
        posted = kwargs["tensor_shape"]
    else:
        unsent = [shape for shape in run.shapes or () if shape is not None][run.sent :]
        posted, run.sent = unsent[0] if unsent else None, run.sent + 1
    if not posted or [n for n in tensor.shape if n != 1] == [n for n in posted if n != 1]:
        return None  # every value lands in its place
    config = communicator.config if communicator else kwargs["config"]
    if config.variable_seq_lengths or getattr(config, "mtp_standalone", False):
        return None  # the stages exchange their shapes
    p2p = sys.modules[P2P]
    if communicator and type(run.arguments.get("p2p_communicator") or communicator) is not (
        p2p.P2PCommunicator
    ):
        return None  # a communicator of another class may post other shapes than it is told
    stage = communicator.pp_group.rank() if communicator else _global_stage()
    misfit = (
        f"Pipeline stage {stage} produced shape {tuple(tensor.shape)}, but the next stage posts a "
        f"buffer of shape {tuple(posted)}."
    )
    if _may_be_meant(tensor, posted) or any(
        map(_is_patched, (sys.modules[SCHEDULES], p2p, communicator))
    ):
        stand_back(ID, "sent a message that may not fit the next stage's buffer", f". {misfit}")
        return None
    return misfit


def _global_stage() -> int:
    from megatron.core import parallel_state

    return int(parallel_state.get_pipeline_model_parallel_rank())


def _may_be_meant(tensor: Any, posted: Any) -> bool:
    """A gradient has to have its tensor's shape. Where none comes back, a run is freer."""
    forward_only = run.arguments.get("forward_only")
    if forward_only and run.arguments.get("adjust_tensor_shapes_fn"):
        return True  # nothing then uses the shapes to send, so they need not be the receiver's
    return (forward_only or not tensor.requires_grad) and tensor.numel() == math.prod(posted)


def _is_patched(holder: Any) -> bool:
    shaping = (name for name in dir(holder) if name.startswith(SHAPING))
    return any(
        layers.is_changed_by_others(inspect.getattr_static(holder, name)) for name in shaping
    )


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
    targets=[
        Target(wrap_communicate, *COMMUNICATE),
        Target(wrap_interleaved, f"{PIPELINING}_with_interleaving(*, forward_only)"),
        Target(wrap_1f1b, f"{PIPELINING}_without_interleaving(*, forward_only)"),
        Target(wrap_get_tensor_shapes, f"{SCHEDULES}:get_tensor_shapes()"),
        Target(wrap_forward_step, f"{SCHEDULES}:forward_step()"),
    ],
    every_rank=False,
)
