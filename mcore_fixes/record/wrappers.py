"""The wrappers that record a job. They import torch only once they run."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ..fix import Function, Target
from ..fixes import _optimizers
from ..fixes._calls import Arguments, during, parameter_names
from ..fixes._upstream import OPTIMIZER, SCHEDULES
from . import guard
from .guard import looking

if TYPE_CHECKING:
    from torch.nn import Module

    from megatron.core.optimizer import MegatronOptimizer

    from .forwards import Forwards
    from .recorder import Recorder

IN_A_GRAPH = (
    "The optimizer's step is captured in a CUDA graph. Record without --optimizer-cuda-graph."
)
# A chain of optimizers may call the `step` of its parts.
_is_stepping = ContextVar("is_stepping", default=False)


def wrap_get_optimizer(original: Function) -> Function:
    def get_megatron_optimizer(*args: Any, **kwargs: Any) -> Any:
        optimizer = original(*args, **kwargs)
        _note_chunks(optimizer, Arguments(["config", "model_chunks"], args, kwargs))
        return optimizer

    return get_megatron_optimizer


@looking
def _note_chunks(optimizer: MegatronOptimizer, arguments: Arguments) -> None:
    from . import recorder

    recorder.note_chunks(optimizer, arguments.get("model_chunks"))


def wrap_fsdp_init(original: Function) -> Function:
    names = parameter_names(original)

    def __init__(*args: Any, **kwargs: Any) -> None:
        _place_before_sharding(Arguments(names, args, kwargs).get("module"))
        original(*args, **kwargs)

    return __init__


@looking
def _place_before_sharding(model: Module) -> None:
    from . import parameters, placing

    vars(model)[parameters.UNSHARDED] = placing.place(model)


def wrap_step(original: Function) -> Function:
    def step(self: MegatronOptimizer, *args: Any, **kwargs: Any) -> Any:
        import torch

        if _is_stepping.get():
            return original(self, *args, **kwargs)
        if torch.cuda.is_current_stream_capturing():
            guard.stop(IN_A_GRAPH)
        model = _find_recorder(self)
        if model is None or model.is_done:
            return original(self, *args, **kwargs)
        _optimizers.do_what_is_due()  # which the step would do first
        looking(model.before_step)(self)
        with during(_is_stepping, True):
            result = original(self, *args, **kwargs)
        looking(model.after_step)(self, result)
        return result

    return step


@looking
def _find_recorder(optimizer: MegatronOptimizer) -> Recorder:
    from . import recorder

    return recorder.recorder_of(optimizer)


def wrap_forward(original: Function) -> Function:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        import torch

        forwards = _find_forwards(self) if torch.is_grad_enabled() else None
        output = original(self, *args, **kwargs)
        if forwards:
            looking(forwards.add_call)(self, args, kwargs, output)
        return output

    return forward


@looking
def _find_forwards(chunk: Module) -> Forwards | None:
    from . import recorder

    return recorder.forwards_of(chunk)


def wrap_loss(original: Function) -> Function:
    names = parameter_names(original)

    def forward_step_calc_loss(*args: Any, **kwargs: Any) -> Any:
        import torch

        outputs = original(*args, **kwargs)
        if torch.is_grad_enabled():
            _note_loss(Arguments(names, args, kwargs), outputs)
        return outputs

    return forward_step_calc_loss


@looking
def _note_loss(arguments: Arguments, outputs: tuple[Any, Any]) -> None:
    import torch

    from . import recorder

    chunk, (loss, tokens) = arguments.get("model"), outputs
    is_loss = torch.is_tensor(loss) and loss.numel() == 1  # other stages return activations
    forwards = recorder.find_forwards(chunk) if is_loss else None
    if forwards:
        is_per_token = arguments.get("config").calculate_per_token_loss
        forwards.add_loss(loss, tokens, is_per_token, arguments.get("num_microbatches"))


DISTRIBUTED = "megatron.core.distributed"
OPTIMIZERS = ("ChainedOptimizer", "MixedPrecisionOptimizer", "FP32Optimizer")
FSDP_CLASSES = (
    "torch_fully_sharded_data_parallel:TorchFullyShardedDataParallel",
    "fsdp.mcore_fsdp_adapter:FullyShardedDataParallel",
    "fsdp.mcore_adapter_v1:FullyShardedDataParallelV1",  # from 0.21
)
TARGETS = [
    Target(wrap_get_optimizer, "megatron.core.optimizer:get_megatron_optimizer()"),
    *(Target(wrap_step, f"{OPTIMIZER}:{name}.step(self)") for name in OPTIMIZERS),
    *(Target(wrap_fsdp_init, f"{DISTRIBUTED}.{name}.__init__(self)") for name in FSDP_CLASSES),
    Target(wrap_forward, f"{DISTRIBUTED}.data_parallel_base:_BaseDataParallel.forward()"),
    Target(wrap_loss, f"{SCHEDULES}:forward_step_calc_loss(model)"),
]
