"""At TP=2, compares Muon's update of a duplicated layer with that of torch's own linear layer."""

from __future__ import annotations

import importlib

import torch

from megatron.core import distributed

from .... import projects
from ....standins import transformer_engine as te_on_cpu
from .. import Absent, Unchecked, _models, _transformer_engine
from .._common import plain
from . import _muon

RANKS = 2
RIGHT = 1

if not projects.has_module("megatron.core.optimizer.muon"):
    raise Absent("This release has no Muon.")
if te_on_cpu.unusable:
    raise Unchecked(te_on_cpu.unusable)
if not _transformer_engine.is_here():
    raise Absent("Only Transformer Engine's layers have this bug, and it is not installed.")
_muon.require()
importlib.import_module("megatron.core.optimizer.muon")

from megatron.core.extensions.transformer_engine import TELinear  # noqa: E402


def run() -> object:
    config = _models.start(tp=2, bf16=True, params_dtype=torch.bfloat16)
    options = {"config": config, "init_method": torch.nn.init.zeros_, "bias": False}
    options.update(skip_bias_add=False, skip_weight_param_allocation=False)
    duplicated = TELinear(16, 4, parallel_mode="duplicated", **options)
    whole = torch.nn.Linear(16, 4).bfloat16()
    torch.nn.init.zeros_(whole.weight)
    ddp_config = distributed.DistributedDataParallelConfig()
    layers = torch.nn.Sequential(duplicated, whole).cuda()
    model = distributed.DistributedDataParallel(config, ddp_config, layers)
    optimizer = _muon.build(model, lr=1, muon_tp_mode="duplicated")
    for weight in (duplicated.weight, whole.weight):
        weight.main_grad.fill_diagonal_(1)
    optimizer.step()
    return plain(round(float(duplicated.weight.float().norm() / whole.weight.float().norm()), 1))
