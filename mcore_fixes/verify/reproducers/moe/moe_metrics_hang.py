"""Logs a balancing loss that only the last of two stages has recorded."""

from __future__ import annotations

from unittest import mock

import torch
import torch.distributed as dist

from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils

from .._common import on_device, parameters_of, plain

RANKS = 2
RIGHT = 1
DEADLINE = 3.0


def run() -> object:
    parallel_state.initialize_model_parallel(1, 2)
    takes = parameters_of(moe_utils.track_moe_metrics, "track_moe_metrics")
    # As Megatron-LM's training loop calls it.
    told = {"force_initialize": True, "track_names": ["loss"], "num_layers": 2, "mtp_num_layers": 1}
    layers = 2 + ("mtp_num_layers" in takes)
    if dist.get_rank() == 1:
        moe_utils.save_to_aux_losses_tracker("loss", on_device(layers), 2, layers)
    dist.barrier()  # in training, the optimizer's step lies between
    logged: dict[str, torch.Tensor] = {}
    told = {name: value for name, value in told.items() if name in takes}
    moe_utils.track_moe_metrics(1, 0, mock.Mock(), None, logged, **told)
    return plain(logged["loss"]) if dist.get_rank() == 1 else None
