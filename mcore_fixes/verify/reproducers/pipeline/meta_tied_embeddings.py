"""Builds both stages under the meta device, with an embedding of ones."""

from __future__ import annotations

import torch

from megatron.core.transformer import TransformerConfig

from .. import Absent, _models
from .._common import plain
from . import _stages

if not hasattr(TransformerConfig, "init_model_with_meta_device"):
    raise Absent("This release cannot build on the meta device.")

RANKS = 2
RIGHT = 1


def run() -> object:
    config = _models.start(pp=2, init_model_with_meta_device=True, init_method=torch.nn.init.ones_)
    config.use_cpu_initialization = False
    with torch.device("meta"):
        stage = _stages.build(config)
    return plain(stage.shared_embedding_or_output_weight()[0, 0])
