"""Transformer Engine's and apex's Python without their compiled libraries, for CPU ranks.

TE's layers can then be built and their gradients reduced, and its Triton kernels are interpreted.
Its norms and most GEMMs cannot run. An installed library is never loaded: without a driver that
fails, and with one it starts CUDA, which does not survive a fork.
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

# Megatron falls back on plain torch where it cannot import these.
KERNELS = (
    "apex",
    "amp_C",
    "transformer_engine.pytorch.optimizers",
)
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
    os.environ.pop("NVTE_RELEASE_BUILD", None)
    sys.modules[EXTENSION] = _Extension(EXTENSION)
    vars(sys.modules[EXTENSION]).update(get_cudnn_version=lambda: 0)
    sys.modules["transformer_engine.jax"] = None
    wrapt.register_post_import_hook(_load_no_library, "transformer_engine.common")
    wrapt.register_post_import_hook(_believe_in_cuda, "transformer_engine.pytorch.module.base")
    wrapt.register_post_import_hook(_plain_linear, "transformer_engine.pytorch.module.linear")
    wrapt.register_post_import_hook(_any_device, "transformer_engine.pytorch.cross_entropy")
    wrapt.register_post_import_hook(_plain_router, "megatron.core.transformer.moe.moe_utils")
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


def _plain_linear(linear: ModuleType) -> None:
    """For duplicated and column-parallel layers without a bias, with the collectives of TE's."""

    def forward(self: Any, inputs: Tensor, **unused: object) -> Tensor:
        from megatron.core import tensor_parallel

        if self.parallel_mode == "row" or self.use_bias:
            raise NotImplementedError("this layer needs Transformer Engine's library")
        if self.parallel_mode == "column" and self.sequence_parallel:
            inputs = tensor_parallel.gather_from_sequence_parallel_region(inputs)
        elif self.parallel_mode == "column":
            inputs = tensor_parallel.copy_to_tensor_model_parallel_region(inputs)
        return torch.nn.functional.linear(inputs, self.weight)

    linear.Linear.forward = forward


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
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(major=9, minor=0)


def _any_device(cross_entropy: ModuleType) -> None:
    """From 2.21 its check of the input also wants a GPU, which the interpreter does not need."""
    cross_entropy._validate_inputs = lambda *args, **kwargs: None


def _plain_router(moe_utils: ModuleType) -> None:
    moe_utils.te_general_gemm = None
