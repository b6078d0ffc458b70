"""The wrappers that record a job. They only read, and their errors only end the recording."""

from __future__ import annotations

from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Iterator

from ..engine import settings
from ..engine.log import describe, warn_once
from ..fix import Function, Target
from ..fixes import _optimizers
from ..fixes._calls import Arguments, parameter_names
from ..fixes._upstream import OPTIMIZER, SCHEDULES

if TYPE_CHECKING:
    from torch.nn import Module

    from megatron.core.optimizer import MegatronOptimizer

    from .forwards import Forwards

_has_failed = False
_is_stepping = False  # a chain of optimizers may call the `step` of its parts
_running: list[Forwards] = []  # those of the chunk whose forward pass is being recorded


@contextmanager
def _stopping_on_error() -> Iterator[None]:
    global _has_failed
    try:
        yield
    except Exception as error:
        _has_failed = True
        message = (
            f"{settings.RECORD}: recording has stopped, and the job goes on. {describe(error)}"
        )
        warn_once(message, key=_stopping_on_error)


def _may_look() -> bool:
    """Inside a compiled or captured graph, our work would change the graph."""
    import torch

    if _has_failed or torch.compiler.is_compiling():
        return False
    return not torch.cuda.is_current_stream_capturing()


def _find_wanted_forwards(chunk: Module) -> Forwards | None:
    import torch

    from . import recorder

    forwards = recorder.forwards_of(chunk)
    return forwards if forwards.is_wanted and torch.is_grad_enabled() else None


def wrap_get_optimizer(original: Function) -> Function:
    def get_megatron_optimizer(*args: Any, **kwargs: Any) -> Any:
        optimizer = original(*args, **kwargs)
        with _stopping_on_error():
            from . import recorder

            chunks = Arguments(["config", "model_chunks"], args, kwargs).get("model_chunks")
            recorder.note_chunks(optimizer, chunks)
        return optimizer

    return get_megatron_optimizer


def wrap_step(original: Function) -> Function:
    def step(self: MegatronOptimizer, *args: Any, **kwargs: Any) -> Any:
        global _is_stepping
        model = None
        if not _is_stepping and _may_look():
            with _stopping_on_error():
                from . import recorder

                model = recorder.recorder_of(self)
        if model is None or model.is_done:
            return original(self, *args, **kwargs)

        _optimizers.do_what_is_due()  # which the step would do first
        with _stopping_on_error():
            model.before_step(self)
        _is_stepping = True
        try:
            result = original(self, *args, **kwargs)
        finally:
            _is_stepping = False
        with _stopping_on_error():
            model.after_step(self, result)
        return result

    return step


def wrap_forward(original: Function) -> Function:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        forwards = None
        if _may_look():
            with _stopping_on_error():
                forwards = _find_wanted_forwards(self)
                if forwards:
                    forwards.add_batch(self, args, kwargs)
        if forwards is None:
            return original(self, *args, **kwargs)
        _running.append(forwards)
        try:
            return original(self, *args, **kwargs)
        finally:
            _running.pop()

    return forward


def wrap_router(original: Function) -> Function:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        outputs = original(self, *args, **kwargs)
        if _may_look() and _running:
            with _stopping_on_error():
                _running[-1].add_routing(self, routing_map=outputs[1])
        return outputs

    return forward


def wrap_loss(original: Function) -> Function:
    names = parameter_names(original)

    def forward_step_calc_loss(*args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        if _may_look():
            with _stopping_on_error():
                _note_loss(Arguments(names, args, kwargs), outputs)
        return outputs

    return forward_step_calc_loss


def _note_loss(arguments: Arguments, outputs: tuple[Any, Any]) -> None:
    import torch

    chunk, (loss, tokens) = arguments.get("model"), outputs
    is_loss = torch.is_tensor(loss) and loss.numel() == 1  # other stages return activations
    forwards = _find_wanted_forwards(chunk) if isinstance(chunk, torch.nn.Module) else None
    if forwards and is_loss:
        is_per_token = arguments.get("config").calculate_per_token_loss
        forwards.add_loss(loss, tokens, is_per_token, arguments.get("num_microbatches"))


OPTIMIZERS = ("ChainedOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer")
TARGETS = [
    Target(wrap_get_optimizer, "megatron.core.optimizer:get_megatron_optimizer()"),
    *(Target(wrap_step, f"{OPTIMIZER}:{name}.step(self)") for name in OPTIMIZERS),
    Target(
        wrap_forward, "megatron.core.distributed.data_parallel_base:_BaseDataParallel.forward()"
    ),
    Target(wrap_router, "megatron.core.transformer.moe.router:TopKRouter.forward(self)"),
    Target(wrap_loss, f"{SCHEDULES}:forward_step_calc_loss(model)"),
]
