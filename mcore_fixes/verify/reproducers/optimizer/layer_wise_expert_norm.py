"""Takes the norm of one dense weight, and of one expert that has two replicas."""

from __future__ import annotations

import importlib

import torch

from megatron.core import parallel_state

from .... import projects
from .. import Absent
from .._common import on_device, plain

NAME = "megatron.core.optimizer.layer_wise_optimizer"
if not projects.has_module(NAME):
    raise Absent("This release has no layer-wise optimizer.")

RANKS = 2
RIGHT = 5


def run() -> object:
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.process_groups_config import ProcessGroupCollection

    parallel_state.initialize_model_parallel(2, expert_tensor_parallel_size=1)
    dense, expert = (torch.nn.Parameter(on_device([[0]]).bfloat16()) for _ in range(2))
    vars(expert).update(allreduce=False, tensor_model_parallel=True)
    groups = [{"params": [dense]}, {"params": [expert], "is_expert_parallel": True}]
    optimizer = importlib.import_module(NAME).LayerWiseDistributedOptimizer(
        [torch.optim.SGD(groups, lr=0)],
        OptimizerConfig(bf16=True),
        ProcessGroupCollection.use_mpu_process_groups(),
    )
    dense.main_grad = on_device([[3]])
    expert.main_grad = on_device([[4]])
    optimizer.prepare_grads()
    return plain(float(optimizer.get_grad_norm()))
