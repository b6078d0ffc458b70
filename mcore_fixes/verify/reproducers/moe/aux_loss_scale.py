"""Compares the gradient of a router's balancing loss with plain torch's, with per-token loss."""

from __future__ import annotations

import torch.distributed as dist

from megatron.core import parallel_state

from .._common import on_device, plain
from . import _router

RANKS = 2
RIGHT = 1


def run() -> object:
    parallel_state.initialize_model_parallel(2)
    kind = "seq_aux_loss" if _router.HAS_KINDS else "aux_loss"
    router = _router.make(
        moe_router_load_balancing_type=kind, moe_aux_loss_coeff=1.0, calculate_per_token_loss=True
    )
    tokens = on_device([1, 0]).repeat(2, 4, 1)
    padding = (
        {"padding_mask": on_device(0).repeat(2, 4).bool()} if _router.takes_padding(router) else {}
    )
    part = _router.relative_gradient(router, tokens, **padding)
    dist.all_reduce(part)
    return plain(part / 16)  # as finalize_model_grads sums over TP, and divides by the tokens
