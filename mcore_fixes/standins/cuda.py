"""A stand-in for the GPU, so that Megatron's own code runs on the CPU over gloo.

For `verify` and the tests only. Call `install` before Megatron is imported.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from types import ModuleType
from typing import Any, Iterable

import torch
import wrapt
from torch import Tensor

from ..fix import Function
from ..fixes._calls import replacing_attribute
from . import offloading
from . import transformer_engine as te_on_cpu

FACTORIES = ("arange", "empty", "full", "ones", "rand", "randint", "randn", "tensor", "zeros")


class Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self.record = self.wait = self.synchronize = _nothing


class Stream:
    """On the CPU all work is already in order."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.synchronize = self.wait_stream = self.wait_event = _nothing
        self.record_event = Event


class Device(str):
    """The CPU, which Megatron also writes into strings such as f"cuda:{device}"."""

    def __format__(self, spec: str) -> str:
        return "0"


class _CpuTorch:
    """For a module that calls torch.device("cuda", index). The type itself cannot be replaced."""

    def device(self, *args: object) -> torch.device:
        return torch.device("cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _dummy_wgrad_on_cpu(module: Any) -> None:
    original = getattr(module, "get_dummy_wgrad", None)

    def get_dummy_wgrad(*args: Any, **kwargs: Any) -> Any:
        with replacing_attribute(module, "torch", _CpuTorch()):
            return original and original(*args, **kwargs)

    if original:
        module.get_dummy_wgrad = get_dummy_wgrad


@functools.lru_cache(maxsize=None)  # once is enough
def install() -> None:
    cuda = torch.cuda
    cuda.current_device = lambda: Device("cpu")
    # Separate functions, since torch.compile's tables refuse one function under two names.
    cuda.set_device = lambda device: None
    cuda.synchronize = lambda device=None: None
    cuda.current_stream = lambda device=None: Stream()
    cuda.default_stream = lambda device=None: Stream()
    cuda.Stream, cuda.Event = Stream, Event
    torch.Tensor.record_stream = lambda self, stream: None
    torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    cuda.is_current_stream_capturing = lambda: False
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    # torch lists its factories on first use, and `with torch.device("meta")` acts on those alone.
    with contextlib.suppress(ImportError):  # before torch 2.0
        importlib.import_module("torch.utils._device")._device_constructors()
    for name in FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name), "device"))
    torch.distributed._make_nccl_premul_sum = _premul_sum
    torch.histc = _also_of_integers(torch.histc)
    torch.baddbmm = _safe_at_beta_zero(torch.baddbmm)

    torch.autocast.__init__ = _on_cpu(torch.autocast.__init__, "device_type")
    if hasattr(torch.amp, "custom_fwd"):
        torch.amp.custom_fwd = _on_cpu(torch.amp.custom_fwd, "device_type")
        torch.amp.custom_bwd = _on_cpu(torch.amp.custom_bwd, "device_type")
    else:  # before torch 2.4 they take no device, and use these
        torch.is_autocast_enabled = lambda: torch.is_autocast_cpu_enabled()
        torch.get_autocast_gpu_dtype = lambda: torch.get_autocast_cpu_dtype()
        torch.cuda.amp.autocast = torch.cuda.amp.autocast_mode.autocast = torch.cpu.amp.autocast
        torch.cuda.amp.autocast_mode._cast = _cast  # which apex calls

    for package in ("megatron.core", "apex.transformer"):
        wrapt.register_post_import_hook(_one_random_stream, f"{package}.tensor_parallel.random")
    wrapt.register_post_import_hook(_no_cuda_compiler, "torch.utils.cpp_extension")
    wrapt.register_post_import_hook(_plain_layer_norm, "apex.normalization.fused_layer_norm")
    wrapt.register_post_import_hook(offloading.install, offloading.MODULE)
    rotary = "megatron.core.models.common.embeddings.rotary_pos_embedding"
    wrapt.register_post_import_hook(lambda module: setattr(module, "torch", _CpuTorch()), rotary)
    wrapt.register_post_import_hook(_dummy_wgrad_on_cpu, "transformer_engine.pytorch.module.base")
    te_on_cpu.install()
    # Afterwards, since it hides the built-in `type` from the annotations that those evaluate.
    torch.Tensor.type = _named_as_on_cuda(torch.Tensor.type)


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _on_cpu(function: Function, keyword: str) -> Function:
    """Turns "cuda" into "cpu", in that keyword or in any positional argument."""

    @functools.wraps(function)
    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        if str(kwargs.get(keyword)).startswith("cuda"):
            kwargs[keyword] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*("cpu" if type(a) is str and a == "cuda" else a for a in args), **kwargs)

    return on_cpu


def _named_as_on_cuda(type_: Function) -> Function:
    """The optimizers tell dtypes apart by names such as "torch.cuda.FloatTensor"."""

    def like_cuda(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        on_cpu = (each.replace("cuda.", "") if isinstance(each, str) else each for each in args)
        result = type_(tensor, *on_cpu, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return like_cuda


def _premul_sum(factor: float) -> float:
    """NCCL's sum of scaled inputs, for Megatron-FSDP. The factor stands for the operation."""
    _teach_premul_sum()
    return float(factor)


@functools.lru_cache(maxsize=None)
def _teach_premul_sum() -> None:
    dist = torch.distributed
    all_reduce, reduce_scatter = dist.all_reduce, dist.reduce_scatter_tensor

    def reduce(tensor: Tensor, op: object = dist.ReduceOp.SUM, *args: Any, **kwargs: Any) -> Any:
        if isinstance(op, float):
            tensor, op = tensor.mul_(op), dist.ReduceOp.SUM
        return all_reduce(tensor, op, *args, **kwargs)

    def scatter(
        output: Tensor, input: Tensor, op: object = dist.ReduceOp.SUM, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(op, float):
            input, op = input * op, dist.ReduceOp.SUM
        return reduce_scatter(output, input, op, *args, **kwargs)

    dist.all_reduce, dist.reduce_scatter_tensor = reduce, scatter


def _also_of_integers(histc: Function) -> Function:
    def like_cuda(values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return histc(values.double(), *args, **kwargs).to(values.dtype)

    return like_cuda


def _safe_at_beta_zero(baddbmm: Function) -> Function:
    """Attention passes beta=0 and uninitialised memory, whose NaNs old CPU kernels let through."""

    def like_cuda(input_: Tensor, *args: Any, beta: float = 1, **kwargs: Any) -> Any:
        if beta == 0:
            return baddbmm(torch.zeros_like(input_), *args, beta=1, **kwargs)
        return baddbmm(input_, *args, beta=beta, **kwargs)

    return like_cuda


def _one_random_stream(module: ModuleType) -> None:
    module.CudaRNGStatesTracker.fork = lambda self, *args, **kwargs: contextlib.nullcontext()
    module._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    module._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)


def _no_cuda_compiler(module: ModuleType) -> None:
    """megatron-core 0.15 builds an extension on import, and expects this error if it cannot."""

    def load_inline(*args: object, **kwargs: object) -> None:
        raise RuntimeError("there is no GPU to build for")

    module.load_inline = load_inline


def _cast(values: Iterable[Any], dtype: torch.dtype) -> list[Any]:
    return [v.to(dtype) if torch.is_tensor(v) and v.is_floating_point() else v for v in values]


def _plain_layer_norm(module: ModuleType) -> None:
    """In place of apex's kernel, which under autocast takes and returns 16 bits."""

    def forward(self: torch.nn.LayerNorm, hidden: Tensor) -> Tensor:
        autocast = torch.is_autocast_cpu_enabled()
        dtype = torch.get_autocast_cpu_dtype() if autocast else self.weight.dtype
        hidden, weight, bias = _cast(_cast([hidden, self.weight, self.bias], dtype), torch.float32)
        return torch.layer_norm(hidden, weight.shape, weight, bias, self.eps).to(dtype)

    module.MixedFusedLayerNorm.forward = forward
