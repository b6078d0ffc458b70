"""Sends float32 to a stage that posts bfloat16, as a bias-less model does under autocast."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common import on_device, plain
from .._pipeline import run_schedule

RANKS = 2
RIGHT = [1, 2, 3, 4]


def run() -> object:
    def stage(received: Tensor | None) -> Tensor:
        return on_device([[[1, 2, 3, 4]]]) if received is None else received

    try:
        outputs = run_schedule([stage], shape=(1, 1, 4), dtype=torch.bfloat16)
    except RuntimeError as error:  # NCCL over sockets, as when ranks share a GPU
        if "truncated" not in str(error):
            raise
        return "message truncated"
    return plain(outputs[0].flatten()) if outputs else None
