"""Builds Muon for the QKV weight of a gated attention, and reads how it would split that."""

from __future__ import annotations

import importlib.util
import inspect
from typing import Any

import torch

from megatron.core import distributed, optimizer
from megatron.core.transformer import TransformerConfig

from .... import projects
from .. import Absent, Unchecked, _models

RANKS = 1
RIGHT = [2, 2, 2, 2]
EMERGING = "megatron.core.optimizer.emerging_optimizers"

if not hasattr(TransformerConfig, "attention_output_gate"):
    raise Absent("This release's attention has no output gate.")
if projects.has_module(EMERGING):
    gated = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=2)
    gated.attention_output_gate = True
    if len(importlib.import_module(EMERGING)._get_qkv_split_shapes(gated)) == len(RIGHT):
        raise Absent("This release's Muon splits the gate off.")
if importlib.util.find_spec("emerging_optimizers") is None:
    raise Unchecked("Muon needs the package emerging-optimizers, which is not installed.")

from megatron.core.optimizer import muon  # noqa: E402


def _take_the_older_name() -> None:
    """0.16 was written for a release of emerging-optimizers that said `use_nesterov`."""
    base: Any = muon.OrthogonalizedOptimizer
    if "nesterov" in inspect.signature(base.__init__).parameters:
        init = base.__init__
        base.__init__ = lambda *args, use_nesterov, **more: init(
            *args, nesterov=use_nesterov, **more
        )


def run() -> object:
    config = _models.start(attention_output_gate=True, bf16=True)
    layers = torch.nn.ModuleDict({"linear_qkv": torch.nn.Linear(4, 16)}).bfloat16().cuda()
    ddp_config = distributed.DistributedDataParallelConfig()
    model = distributed.DistributedDataParallel(config, ddp_config, layers)
    if projects.minor(str(projects.version("megatron-core"))) == (0, 16):
        _take_the_older_name()
    settings = optimizer.OptimizerConfig(optimizer="muon", lr=0, bf16=True)
    chain = muon.get_megatron_muon_optimizer(settings, [model])
    inner = [each.optimizer for each in chain.chained_optimizers]
    return next(list(each.qkv_split_shapes) for each in inner if hasattr(each, "qkv_split_shapes"))
