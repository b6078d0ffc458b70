"""Computes checkpoint offsets on two ranks that hold the same keys in opposite orders."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from .._common import load_uneven_dtensor, uneven_rows, world_mesh

RANKS = 2
RIGHT = [1, 3]
load = load_uneven_dtensor


def run(uneven_dtensor: Any) -> Any:
    rank, mesh = dist.get_rank(), world_mesh()
    a, b = uneven_rows(mesh, (1, 3)[rank], whole=4), uneven_rows(mesh, (3, 1)[rank], whole=4)
    state = {"a": a, "b": b} if rank == 0 else {"b": b, "a": a}
    uneven_dtensor.preprocess_state_dict_for_uneven_dtensor(state)
    return [t._local_tensor.__create_chunk_list__()[0].offsets[0] for t in (a, b)] if rank else None
