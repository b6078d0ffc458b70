"""Takes the gradient norm of a duplicated and a column-parallel layer of Transformer Engine's."""

from __future__ import annotations

import inspect

import torch
import torch.distributed as dist

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from .... import projects
from ....standins import transformer_engine as te_on_cpu
from .. import Absent, Unchecked, _models, _transformer_engine
from .._common import plain

RANKS = 2
RIGHT = 5

if te_on_cpu.unusable:
    raise Unchecked(te_on_cpu.unusable)
if not _transformer_engine.is_here():
    raise Absent("Only Transformer Engine's layers have this bug, and it is not installed.")
if not projects.has_module("megatron.core.extensions.transformer_engine"):
    raise Absent("This release has no duplicated linear layers.")

from megatron.core.extensions import transformer_engine as te_layers  # noqa: E402

if "duplicated" not in inspect.getsource(te_layers):
    raise Absent("This release has no duplicated linear layers.")


def run() -> object:
    config = _models.start(tp=2)
    options = {"config": config, "init_method": torch.nn.init.ones_, "bias": False}
    options.update(skip_bias_add=False, skip_weight_param_allocation=False)
    duplicated = te_layers.TELinear(4, 4, parallel_mode="duplicated", **options)
    duplicated.reset_parameters()  # as after the meta device; from 0.17 only that shows the bug
    sharded = te_layers.TEColumnParallelLinear(
        4, 4, gather_output=False, is_expert=False, **options
    )
    layers = torch.nn.Sequential(duplicated, sharded).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layers)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0, clip_grad=100), [model])
    duplicated.weight.main_grad[0, 0] = 3
    sharded.weight.main_grad[0, 0] = 4 * dist.get_rank()
    _, grad_norm, _ = optimizer.step()
    return plain(float(grad_norm))
