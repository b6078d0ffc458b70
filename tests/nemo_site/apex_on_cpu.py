"""What NeMo takes from apex, by name, with plain torch in place of the CUDA kernels.

NVIDIA's apex is not on PyPI. Its tensor parallelism, which NeMo uses up to 1.17, is the code that
became megatron-core 0.1, so that takes its place.
"""

import enum
from types import SimpleNamespace

import torch

from megatron import core
from megatron.core import parallel_state  # noqa: F401
from megatron.core.enums import ModelType  # noqa: F401
from megatron.core.utils import divide  # noqa: F401

AttnMaskType = enum.Enum("AttnMaskType", "padding causal")
AttnType = enum.Enum("AttnType", "self_attn cross_attn")

_GLOBAL_NUM_MICROBATCHES_CALCULATOR = None
_batches = SimpleNamespace(count=1)


def setup_microbatch_calculator(global_batch_size, micro_batch_size, data_parallel_size, **unused):
    global _GLOBAL_NUM_MICROBATCHES_CALCULATOR
    _batches.count = global_batch_size // (micro_batch_size * data_parallel_size)
    _GLOBAL_NUM_MICROBATCHES_CALCULATOR = SimpleNamespace(
        current_global_batch_size=global_batch_size, micro_batch_size=micro_batch_size
    )


def get_num_microbatches():
    return _batches.count


def listify_model(model):
    return model if isinstance(model, list) else [model]


def _cast_if_autocast_enabled(*args):
    if not torch.is_autocast_cpu_enabled():
        return args
    dtype = torch.get_autocast_cpu_dtype()
    return [a.to(dtype) if torch.is_tensor(a) and a.is_floating_point() else a for a in args]


class MixedFusedLayerNorm(torch.nn.LayerNorm):
    """The CUDA-on-CPU stand-in gives it its forward pass, as it does apex's own."""

    def __init__(self, size, eps=1e-5, **unused):
        super().__init__(size, eps)


class FusedScaleMaskSoftmax(torch.nn.Module):
    """Always takes the unfused path, which NeMo's subclass provides."""

    def __init__(self, in_fp16, in_bf16, mask_type, fusion, mask_func, softmax_in_fp32, scale):
        super().__init__()
        self.input_in_fp16, self.input_in_float16 = in_fp16, in_fp16 or in_bf16
        self.mask_func, self.softmax_in_fp32, self.scale = mask_func, softmax_in_fp32, scale

    def forward(self, scores, mask):
        return self.forward_torch_softmax(scores, mask)


def _with_apex_keywords(layer):
    class Layer(layer):
        def __init__(self, *args, no_async_tensor_model_parallel_allreduce=None, **kwargs):
            if no_async_tensor_model_parallel_allreduce is not None:
                kwargs["async_tensor_model_parallel_allreduce"] = False
            super().__init__(*args, **kwargs)

    return Layer


tensor_parallel = SimpleNamespace(**vars(core.tensor_parallel))
tensor_parallel.ColumnParallelLinear = _with_apex_keywords(tensor_parallel.ColumnParallelLinear)
