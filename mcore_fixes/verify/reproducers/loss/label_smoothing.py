"""Computes a smoothed loss over a vocabulary of four words on two ranks."""

from __future__ import annotations

import torch.distributed as dist

from megatron.core import parallel_state, tensor_parallel

from .._common import on_device, plain

RANKS = 2
RIGHT = 0.472


def run() -> object:
    parallel_state.initialize_model_parallel(2)
    logits = on_device([[[0, 1]], [[2, 5]]])[dist.get_rank()]
    loss = tensor_parallel.vocab_parallel_cross_entropy(logits, on_device([3]).long(), 0.1)
    return plain(loss[0])
