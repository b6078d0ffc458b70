"""A short last batch, packed sequences or a wrong `seq_length` hang a pipeline or corrupt it.

The next stage posts a buffer of the configured shape, and nothing checks the message against
it. We raise on the sender instead. A send-only call is not told that shape, so we note it as
the schedule works it out. Sends that are not the schedule's own go unchecked: there we cannot
be sure what the receiver posts.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from ..fix import Fix, Function, Releases, Target
from ._shared import COMMUNICATE, P2P

ID = "pipeline-shape"
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
PIPELINING = f"{SCHEDULES}:forward_backward_pipelining"


class _Run(threading.local):
    checking = False  # in one of Megatron's schedules, and outside the model's own code
    interleaved = False  # that schedule has one shape, and passes it to every call
    shapes: Any = ()  # the other schedule's shapes, one for each output of the stage
    unsent: Any = ()  # those still to go for this microbatch


run = _Run()


def wrap_schedule(original: Function) -> Function:
    interleaved = original.__name__.endswith("_with_interleaving")

    def schedule(*args: Any, **kwargs: Any) -> Any:
        adjust = kwargs.get("adjust_tensor_shapes_fn")
        if adjust is not None:
            kwargs["adjust_tensor_shapes_fn"] = _noting(adjust, kwargs.get("forward_only", False))
        # A communicator of another class may post other shapes than it is told.
        custom = kwargs.get("p2p_communicator")
        outer = dict(vars(run))
        run.checking = custom is None or type(custom) is sys.modules[P2P].P2PCommunicator
        run.interleaved, run.shapes, run.unsent = interleaved, (), ()
        try:
            return original(*args, **kwargs)
        finally:
            vars(run).clear()
            vars(run).update(outer)

    return schedule


def _noting(adjust: Function, forward_only: bool) -> Function:
    def adjust_tensor_shapes(to_receive: Any, to_send: Any) -> Any:
        before = list(to_send)
        to_receive, to_send = adjust(to_receive, to_send)
        # Without a backward pass Megatron has no use for the shapes to send, so a function that
        # leaves them alone may yet change what the next stage posts.
        shapes = [to_send] if not to_send or isinstance(to_send[0], int) else list(to_send)
        run.shapes = () if forward_only and shapes == before else shapes
        return to_receive, to_send

    return adjust_tensor_shapes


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
            run.checking, run.unsent = checking, [s for s in run.shapes if s is not None]

    return forward_step


def wrap_communicate(original: Function) -> Function:
    def _communicate(*args: Any, **kwargs: Any) -> Any:
        tensor = kwargs.get("tensor_send_next")
        if tensor is not None and run.checking:
            if run.interleaved:
                posted = kwargs["tensor_shape"]
            else:
                posted = run.unsent.pop(0) if run.unsent else None
            if posted and tensor.shape != tuple(posted):
                _refuse_unless_harmless(tuple(tensor.shape), tuple(posted), args, kwargs)
        return original(*args, **kwargs)

    return _communicate


def _refuse_unless_harmless(sent: Any, posted: Any, args: Any, kwargs: Any) -> None:
    from megatron.core import parallel_state

    config = args[0].config if args else kwargs["config"]
    if config.variable_seq_lengths or getattr(config, "mtp_standalone", False):
        return  # the stages exchange their shapes
    if [n for n in sent if n != 1] == [n for n in posted if n != 1]:
        return  # every value still lands in its place
    stage = args[0].pp_group.rank() if args else parallel_state.get_pipeline_model_parallel_rank()
    raise RuntimeError(
        f"Pipeline stage {stage} produced shape {sent}, but the next stage posts a buffer of "
        f"shape {posted}. Pass the schedule the seq_length and micro_batch_size of the data, or "
        f"set variable_seq_lengths=True if they vary. (mcore-fixes: {ID})"
    )


FIX = Fix(
    id=ID,
    symptom="A pipeline hangs or passes on garbage after a short batch or with packed sequences",
    example="At PP=2, a stage outputs shape (2, 1, 4) where the next one posts (2, 2, 4), and "
    "sends it. It should raise an error that names both shapes.",
    targets=[
        Target(wrap_communicate, *COMMUNICATE),
        Target(wrap_schedule, f"{PIPELINING}_with_interleaving(*, forward_only)"),
        Target(wrap_schedule, f"{PIPELINING}_without_interleaving(*, forward_only)"),
        Target(wrap_get_tensor_shapes, f"{SCHEDULES}:get_tensor_shapes()"),
        Target(wrap_forward_step, f"{SCHEDULES}:forward_step()"),
    ],
    affected={"megatron-core": Releases("0.5")},
    bug=None,
    upstream="pending",
    every_rank=False,
)
