"""Transformer Engine's and apex's Python without their compiled libraries, for CPU ranks.

TE's own layers then run on the kernels of `te_kernels` and `te_attention`, and its Triton kernels
are interpreted. An installed library is never loaded: without a driver that fails, and with one it
starts CUDA, which does not survive a fork.
"""

from __future__ import annotations

import builtins
import importlib
import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import wrapt
from torch import Tensor

from .. import projects
from ..engine.log import describe
from ..fix import Function
from . import te_attention, te_kernels

# Megatron falls back on plain torch where it cannot import these.
KERNELS = ("apex", "amp_C")
EXTENSION = "transformer_engine_torch"
WGRAD = "fused_weight_gradient_mlp_cuda"

unusable: str | None = None  # why an installed Transformer Engine is hidden


class _AnyAttribute(type):
    @property
    def __members__(cls) -> dict[str, object]:
        """Transformer Engine checks that an enum has the very members that it has asked for."""
        return {name: value for name, value in vars(cls).items() if not name.startswith("_")}

    def __getattr__(cls, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, len(cls.__members__))  # as a member of an enum
        return getattr(cls, name)


class _Extension(ModuleType):
    """Each attribute is a class that does nothing."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        inert = _AnyAttribute(name, (), {"__init__": lambda *args, **kwargs: None})
        return vars(self).setdefault(name, inert)


def install() -> None:
    global unusable
    builtins.__import__ = _without_kernels(builtins.__import__)
    sys.modules[WGRAD] = ModuleType(WGRAD)
    vars(sys.modules[WGRAD]).update(
        wgrad_gemm_accum_fp32=_add_wgrad, wgrad_gemm_accum_fp16=_add_wgrad
    )
    if projects.folder("transformer-engine") is None:
        return
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_FRAMEWORK="pytorch", TRITON_INTERPRET="1")
    os.environ["NVTE_MASKED_SOFTMAX_FUSION"] = "0"  # which selects TE's own softmax in torch
    os.environ.pop("NVTE_RELEASE_BUILD", None)
    sys.modules[EXTENSION] = _Extension(EXTENSION)
    vars(sys.modules[EXTENSION]).update(te_kernels.KERNELS)
    sys.modules["transformer_engine.jax"] = None
    wrapt.register_post_import_hook(_load_no_library, "transformer_engine.common")
    for module, hook in {
        "utils": _cpu_is_the_device,
        "module.base": _believe_in_cuda,
        "cross_entropy": _any_device,
        "cpp_extensions.fused_attn": te_attention.replace_kernels,
        "attention.dot_product_attention.utils": te_attention.choose_only_if_needed,
        "attention.dot_product_attention.backends": te_attention.accept_fp32,
        "attention.dot_product_attention.context_parallel": te_attention.wait_only_once,
    }.items():
        wrapt.register_post_import_hook(hook, f"transformer_engine.pytorch.{module}")
    try:
        with mock.patch.object(ExtensionFileLoader, "create_module", _create):
            importlib.import_module("transformer_engine.pytorch")
    except Exception as error:
        unusable = f"Transformer Engine does not load without its library ({describe(error)})."
        for name in [name for name in sys.modules if name.startswith("transformer_engine")]:
            del sys.modules[name]
        sys.modules["transformer_engine"] = None


def name_missing_classes() -> None:
    """Without TE its classes are mocks, and these modules ask whether a layer is an instance."""

    def name(module: ModuleType) -> None:
        for key, value in list(vars(module).items()):
            if key.endswith(("Linear", "Tensor")) and isinstance(value, (mock.Mock, type(None))):
                setattr(module, key, type(key, (), {}))

    for module in ("transformer.multi_latent_attention", "tensor_parallel.inference_layers"):
        wrapt.register_post_import_hook(name, f"megatron.core.{module}")


def _without_kernels(import_: Function) -> Function:
    """For Megatron alone. Old NeMo has no fallback, and takes its parallelism from apex."""

    def __import__(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        if name.startswith(KERNELS) and (globals or {}).get("__name__", "").startswith("megatron"):
            raise ModuleNotFoundError(f"{name} needs a GPU", name=name)
        return import_(name, globals, *args, **kwargs)

    return __import__


def _create(
    loader: ExtensionFileLoader,
    spec: ModuleSpec,
    create: Function = ExtensionFileLoader.create_module,
) -> object:
    """Up to 2.3, `transformer_engine.pytorch` finds and loads the library by itself."""
    return sys.modules[spec.name] if spec.name == EXTENSION else create(loader, spec)


def _add_wgrad(inputs: Tensor, gradients: Tensor, total: Tensor) -> None:
    total += (gradients.flatten(0, -2).t() @ inputs.flatten(0, -2)).detach()


def _load_no_library(common: ModuleType) -> None:
    common.load_framework_extension = lambda framework: None


def _believe_in_cuda(base: ModuleType) -> None:
    construct = base.TransformerEngineBaseModule.__init__

    def __init__(*args: object, **kwargs: object) -> None:
        is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: True
        try:
            construct(*args, **kwargs)
        finally:
            torch.cuda.is_available = is_available

    base.TransformerEngineBaseModule.__init__ = __init__


def _cpu_is_the_device(utils: ModuleType) -> None:
    def is_cuda(tensor: Tensor) -> bool:
        """For TE alone, since torch would go on to call CUDA."""
        return sys._getframe(1).f_globals.get("__name__", "").startswith("transformer_engine")

    torch.Tensor.is_cuda = property(is_cuda)
    torch.cuda.device.__init__ = lambda self, device: setattr(self, "idx", -1)  # "change nothing"
    hopper = SimpleNamespace(major=9, minor=0, multi_processor_count=1)
    torch.cuda.get_device_properties = lambda device=None: hopper


def _any_device(cross_entropy: ModuleType) -> None:
    """From 2.21 its check of the input also wants a GPU, which the interpreter does not need."""
    cross_entropy._validate_inputs = lambda *args, **kwargs: None
