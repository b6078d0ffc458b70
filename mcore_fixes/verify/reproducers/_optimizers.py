"""A model of a few weights under DDP, with Megatron's optimizer."""

from __future__ import annotations

from typing import NamedTuple

import torch

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig


class Trainable(NamedTuple):
    weights: torch.nn.ParameterList  # whose values all differ
    optimizer: MegatronOptimizer


def build(
    config: TransformerConfig, sizes: list[int], sharded: bool, lr: float = 1, **ddp: object
) -> Trainable:
    """With `sharded`, the optimizer is the distributed one. `ddp` goes into DDP's config."""
    values = torch.arange(float(sum(sizes))).split(sizes)
    weights = torch.nn.ParameterList(each.view(1, -1).clone() for each in values).cuda()
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=sharded, **ddp)
    model = DistributedDataParallel(config, ddp_config, weights)
    settings = OptimizerConfig(lr=lr, min_lr=0, clip_grad=0, use_distributed_optimizer=sharded)
    return Trainable(weights, get_megatron_optimizer(settings, [model]))


def step(optimizer: MegatronOptimizer) -> None:
    """Step the torch optimizer inside Megatron's, on zero gradients."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.optimizer.step()
