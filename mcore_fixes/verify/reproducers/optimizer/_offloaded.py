"""bf16 weights under the distributed optimizer, with Adam offloaded to the host."""

from __future__ import annotations

from unittest import mock

import torch

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import (
    OptimizerConfig,
    distrib_optimizer,
    get_megatron_optimizer,
    optimizer_config,
)
from megatron.core.transformer import TransformerConfig

from .. import Absent
from .._optimizers import Trainable

if not hasattr(OptimizerConfig, "optimizer_cpu_offload"):
    raise Absent("This release cannot offload the optimizer.")


class HostAdam(torch.optim.AdamW):
    """Megatron tells the host's optimizer from the GPU's by its class.

    Without Transformer Engine and apex both are torch's, and loading moves all state to the host.
    """


def build(config: TransformerConfig, is_precision_aware: bool, fraction: float = 1) -> Trainable:
    """Both weights start at 5. `fraction` of them are stepped on the host."""
    # No weight here is in fp8, and without Transformer Engine 0.12 raises in this function.
    distrib_optimizer.quantize_param_shard = lambda *unused: None
    weights = torch.nn.ParameterList(torch.full((1, 2), 5.0) for _ in range(2)).bfloat16().cuda()
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    # Megatron asks for the version of Transformer Engine here, and raises if there is none.
    with mock.patch.object(optimizer_config, "is_te_min_version", create=True):
        settings = OptimizerConfig(
            lr=0.1,
            weight_decay=0,
            clip_grad=0,
            bf16=True,
            use_distributed_optimizer=True,
            use_precision_aware_optimizer=is_precision_aware,
            optimizer_cpu_offload=True,
            optimizer_offload_fraction=fraction,
        )
    model = DistributedDataParallel(config, ddp_config, weights)
    with mock.patch("megatron.core.optimizer.CPUAdam", HostAdam):
        chain = get_megatron_optimizer(settings, [model])
    return Trainable(weights, getattr(chain, "chained_optimizers", [chain])[0])
