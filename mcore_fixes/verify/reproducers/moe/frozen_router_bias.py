"""Routes tokens through a frozen router with an adapter, and runs the update that ends a step."""

from __future__ import annotations

import importlib

import torch

from megatron.core import parallel_state

from ....fixes._upstream import FINALIZE
from .. import Absent
from .._common import on_device, plain
from . import _router

RANKS = 1
RIGHT = [0, 0]

if not _router.HAS_BIAS:
    raise Absent("This release has no expert bias.")


def run() -> object:
    parallel_state.initialize_model_parallel()
    router = _router.make(
        moe_router_enable_expert_bias=True,
        moe_router_score_function="sigmoid",
        moe_router_bias_update_rate=0.5,
    ).requires_grad_(False)
    router.register_parameter("lora_A", torch.nn.Parameter(on_device([0])))
    router(on_device([[[1, 0]]] * 2))
    importlib.import_module(FINALIZE)._update_router_expert_bias([router], router.config)
    return plain(router.expert_bias)
