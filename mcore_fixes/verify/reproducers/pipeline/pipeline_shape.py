"""Sends a batch of one to a stage that posts a batch of two."""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor

from megatron.core import parallel_state

from .._common import on_device
from .._pipeline import run_schedule

RANKS = 2
RIGHT = "refuses to send"


def run() -> object:
    def stage(received: Tensor | None) -> Tensor:
        return on_device(1).repeat(2, 1, 4) if received is None else received

    try:
        run_schedule([stage], shape=(2, 2, 4))
    except RuntimeError as error:
        if "variable_seq_lengths" not in str(error):
            raise
        # The next stage is still waiting. In a job, the launcher would end it.
        group = parallel_state.get_pipeline_model_parallel_group()
        release = dist.P2POp(dist.isend, on_device([0] * 16), 1, group)
        dist.batch_isend_irecv([release])[0].wait()
        return "refuses to send"
    return "sends 8 of 16 values" if dist.get_rank() == 0 else None
