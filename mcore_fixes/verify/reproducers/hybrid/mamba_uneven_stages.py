"""Asks each of two stages which of five layers it builds."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from megatron.core import parallel_state

from .... import projects
from .. import Absent, _models

RANKS = 2
RIGHT = [3, 2]

if not projects.has_module("megatron.core.ssm.mamba_block"):
    raise Absent("This release has no MambaStack.")

try:
    from megatron.core.ssm import mamba_block
except ModuleNotFoundError as error:  # up to 0.12 it needs Transformer Engine
    raise Absent(f"No Mamba model can be built here: {error}.") from error

if not hasattr(mamba_block.MambaStack, "_select_layers_for_pipeline_parallel"):
    raise Absent("This release divides its layers in another way.")


def run() -> object:
    config = _models.start(pp=2)
    vars(config).update(num_layers=5, num_layers_in_first_pipeline_stage=3)
    stack: Any = SimpleNamespace(
        config=config, pp_group=parallel_state.get_pipeline_model_parallel_group()
    )
    _, layers = mamba_block.MambaStack._select_layers_for_pipeline_parallel(stack, list("MMMMM"))
    counts = [0, 0]
    dist.all_gather_object(counts, len(layers))
    return counts
