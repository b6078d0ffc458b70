"""Computes checkpoint offsets on two ranks that hold the same keys in opposite orders."""

from __future__ import annotations

from types import ModuleType

import torch.distributed as dist

from .._common import load_uneven_dtensor, uneven_rows, world_mesh

RANKS = 2
RIGHT = [1, 3]
load = load_uneven_dtensor


def run(uneven_dtensor: ModuleType) -> object:
    rank, mesh = dist.get_rank(), world_mesh()
    a = uneven_rows(mesh, local=1 if rank == 0 else 3, whole=4)
    b = uneven_rows(mesh, local=3 if rank == 0 else 1, whole=4)
    state = {"a": a, "b": b} if rank == 0 else {"b": b, "a": a}
    uneven_dtensor.preprocess_state_dict_for_uneven_dtensor(state)
    return [t._local_tensor.__create_chunk_list__()[0].offsets[0] for t in (a, b)] if rank else None
