"""Compares the gradient of a router's global balancing loss at DP=2 with plain torch's."""

from __future__ import annotations

import torch.distributed as dist

from megatron.core import parallel_state

from .. import Absent
from .._common import on_device, plain
from . import _router

RANKS = 2
RIGHT = 1

if not _router.HAS_GLOBAL_LOSS:
    raise Absent("This release has no global_aux_loss.")


def run() -> object:
    parallel_state.initialize_model_parallel()
    router = _router.make(moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=1.0)
    part = _router.relative_gradient(router, on_device([1, 0]).repeat(2, 1, 1))
    dist.all_reduce(part)
    return plain(part / 2)  # as DDP averages
