"""A model of a few weights under DDP, with Megatron's optimizer."""

from __future__ import annotations

from typing import Any

import torch

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer


def build(config: Any, sizes: list[int], sharded: bool, lr: float = 1, **ddp: Any) -> Any:
    """Returns the weights, whose values all differ, and their optimizer."""
    values = torch.arange(float(sum(sizes))).split(sizes)
    weights = torch.nn.ParameterList(each.view(1, -1).clone() for each in values).cuda()
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=sharded, **ddp)
    model = DistributedDataParallel(config, ddp_config, weights)
    settings = OptimizerConfig(lr=lr, min_lr=0, clip_grad=0, use_distributed_optimizer=sharded)
    return weights, get_megatron_optimizer(settings, [model])


def step(optimizer: Any) -> None:
    """The step of the optimizer within, on zero gradients."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.optimizer.step()
