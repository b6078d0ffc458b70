"""Reads the main weights that a distributed optimizer would save for a bf16 and an fp32 weight."""

from __future__ import annotations

import torch

from megatron.core import distributed, optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from .. import Absent, _models
from .._common import on_device, plain

RANKS = 1
RIGHT = [1, 2]

if not hasattr(DistributedOptimizer, "_get_main_param_and_optimizer_states"):
    raise Absent("This release keeps its optimizer state in another way.")


def run() -> object:
    weights = torch.nn.ParameterList([on_device([[1, 1]]).bfloat16(), on_device([[2, 2]])])
    ddp_config = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = distributed.DistributedDataParallel(_models.start(), ddp_config, weights)
    settings = optimizer.OptimizerConfig(lr=0, bf16=True, use_distributed_optimizer=True)
    chain = optimizer.get_megatron_optimizer(settings, [model])
    [sharded] = getattr(chain, "chained_optimizers", [chain])
    return [plain(sharded._get_main_param_and_optimizer_states(w)["param"][0]) for w in weights]
