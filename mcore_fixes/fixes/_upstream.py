"""Upstream's addresses and module names that several areas need."""

from __future__ import annotations

MEGATRON_LM = "https://github.com/NVIDIA/Megatron-LM"
GPT_DATASET = "megatron.core.datasets.gpt_dataset"
OPTIMIZER = "megatron.core.optimizer.optimizer"
SHARDED_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
LAYERS = "megatron.core.tensor_parallel.layers"
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
TE_LAYERS = "megatron.core.extensions.transformer_engine"


def in_torch_distributed(call: str) -> tuple[str, str]:
    """Both of a function's public names, since other code often wraps just one of them."""
    return f"torch.distributed.distributed_c10d:{call}", f"torch.distributed:{call}"
