"""Reduces a transposed tensor over two tensor-parallel ranks."""

from __future__ import annotations

import torch.distributed as dist

from megatron.core import parallel_state, tensor_parallel

from .._common import on_device, plain

RANKS = 2
RIGHT = [[11, 55], [22, 66], [33, 77], [44, 88]]


def run() -> object:
    parallel_state.initialize_model_parallel(2)
    values = on_device([[1, 2, 3, 4], [5, 6, 7, 8]]) * 10 ** dist.get_rank()
    return plain(tensor_parallel.mappings.reduce_from_tensor_model_parallel_region(values.t()))
