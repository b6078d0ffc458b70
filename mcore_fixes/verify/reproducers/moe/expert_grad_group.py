"""Reduces the gradient of an expert layer that two tensor-parallel ranks each hold whole."""

from __future__ import annotations

from typing import Any

import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer import TransformerConfig

from .. import Absent
from .._common import on_device, plain

RANKS = 2
RIGHT = 11

if not hasattr(TransformerConfig, "expert_tensor_parallel_size"):
    raise Absent("this release has no expert_tensor_parallel_size")


def run() -> Any:
    from megatron.core.distributed import DistributedDataParallelConfig

    parallel_state.initialize_model_parallel(2, expert_tensor_parallel_size=1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=2,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        sequence_parallel=True,
        expert_tensor_parallel_size=1,
        use_cpu_initialization=True,
    )
    layer = tensor_parallel.ColumnParallelLinear(
        1, 1, config=config, init_method=torch.nn.init.ones_, bias=False, is_expert=True
    )
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer.cuda())
    model(on_device([[[10 ** torch.distributed.get_rank()]]]))[0].sum().backward()
    model.finish_grad_sync()
    return plain(layer.weight.main_grad.sum())
