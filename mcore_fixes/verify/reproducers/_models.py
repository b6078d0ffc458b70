"""Small configurations, the gradient norm, and the gradient of a masked loss."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Iterator, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

from ._common import ignore_input_tensor, on_device, plain


class Microbatch(NamedTuple):
    values: list[int]
    loss_mask: list[int]


def start(
    tp: int = 1,
    pp: int = 1,
    cp: int = 1,
    config_type: type[TransformerConfig] = TransformerConfig,
    **fields: object,
) -> TransformerConfig:
    """Make the process groups of that layout, and return a small config for it."""
    parallel_state.initialize_model_parallel(tp, pp, context_parallel_size=cp)
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    return config_type(
        **{"num_layers": 2, "hidden_size": 4, "num_attention_heads": 2, **fields},
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        context_parallel_size=cp,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
    )


def norm_of_3_and_4(config: TransformerConfig, layer: torch.nn.Module) -> object:
    """The optimizer's norm, with those gradients in the two ranks' shards of the first weight."""
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer.cuda())
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0, clip_grad=100), [model])
    next(layer.parameters()).main_grad.view(-1)[0] = 3 + dist.get_rank()
    _, grad_norm, _ = optimizer.step()
    return plain(float(grad_norm))


def masked_gradient(config: TransformerConfig, microbatches: list[Microbatch]) -> Tensor:
    """The schedule's gradient of a weight that multiplies each microbatch's values."""
    weight = on_device(1).requires_grad_()
    model = SimpleNamespace(config=config, model_type=ModelType.encoder_or_decoder)
    model.set_input_tensor = ignore_input_tensor

    def forward_step(data: Iterator[Microbatch], model: object) -> object:
        values, mask = map(on_device, next(data))
        return weight * values, lambda losses: ((losses * mask).sum(), mask.sum().int(), {})

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(microbatches),
        model=model,
        num_microbatches=len(microbatches),
        seq_length=4,
        micro_batch_size=1,
    )
    assert weight.grad is not None
    return weight.grad


def mean_over_ranks(gradient: Tensor) -> object:
    dist.all_reduce(gradient)
    return plain(gradient / dist.get_world_size())
