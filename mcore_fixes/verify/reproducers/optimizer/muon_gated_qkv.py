"""Builds Muon for the QKV weight of a gated attention, and reads how it would split that."""

from __future__ import annotations

import importlib

import torch

from megatron.core import distributed
from megatron.core.transformer import TransformerConfig

from .... import projects
from .. import Absent, _models
from . import _muon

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
_muon.require()
importlib.import_module("megatron.core.optimizer.muon")


def run() -> object:
    config = _models.start(attention_output_gate=True, bf16=True)
    layers = torch.nn.ModuleDict({"linear_qkv": torch.nn.Linear(4, 16)}).bfloat16().cuda()
    ddp_config = distributed.DistributedDataParallelConfig()
    model = distributed.DistributedDataParallel(config, ddp_config, layers)
    chain = _muon.build(model, lr=0)
    inner = [each.optimizer for each in chain.chained_optimizers]
    return next(list(each.qkv_split_shapes) for each in inner if hasattr(each, "qkv_split_shapes"))
