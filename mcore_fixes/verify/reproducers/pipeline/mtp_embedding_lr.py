"""Builds both stages of a model with MTP, and reads the learning rate of each embedding."""

from __future__ import annotations

from megatron.core import optimizer
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig

from .. import Absent, _models
from . import _stages

if not hasattr(TransformerConfig, "mtp_num_layers"):
    raise Absent("This release has no multi-token prediction.")

RANKS = 2
RIGHT = 0.01


def run() -> object:
    config = _models.start(pp=2, mtp_num_layers=1)
    stage = _stages.build(config).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), stage)
    settings = optimizer.OptimizerConfig(lr=1, min_lr=0, decoupled_lr=0.01, decoupled_min_lr=0)
    overrides = {}
    if hasattr(optimizer, "get_standard_config_overrides"):
        overrides["config_overrides"] = optimizer.get_standard_config_overrides(settings)
    groups = optimizer.get_megatron_optimizer(settings, [model], **overrides).param_groups
    weight = stage.embedding.word_embeddings.weight
    return next(g["max_lr"] for g in groups if any(each is weight for each in g["params"]))
