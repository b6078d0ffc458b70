"""Routes four micro batches through a bf16 router, and reads what each of its counters holds."""

from __future__ import annotations

import torch

from megatron.core import parallel_state
from megatron.core.transformer.module import Float16Module

from .. import Absent
from .._common import first_wrong, on_device, plain
from . import _router

RANKS = 1
RIGHT = [1028, 1027]

if not _router.HAS_BIAS:
    raise Absent("This release has no expert bias.")


def run() -> object:
    parallel_state.initialize_model_parallel()
    options = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    if _router.HAS_GLOBAL_LOSS:
        options.update(moe_router_load_balancing_type="global_aux_loss", moe_aux_loss_coeff=1.0)
    router = _router.make(bf16=True, **options)
    Float16Module(router.config, router)
    for second in (257, 257, 257, 256):
        router(on_device([[[1, 0]]] * 257 + [[[0, 1]]] * second).to(torch.bfloat16))
    counters = [b for name, b in router.named_buffers() if name.endswith("tokens_per_expert")]
    return first_wrong(plain(counters), RIGHT)
