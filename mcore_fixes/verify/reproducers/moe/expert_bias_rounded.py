"""Gives a router a bias, and casts it to bf16 as trainers do."""

from __future__ import annotations

from megatron.core.transformer.module import Float16Module

from .. import _models
from .._common import plain
from . import _model

_model.require("moe_router_enable_expert_bias")

RANKS = 1
RIGHT = 4.01


def run() -> object:
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.moe.router import TopKRouter

    fields = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    config = _models.start(num_moe_experts=2, add_bias_linear=False, bf16=True, **fields)
    groups = [getattr(moe_utils, n)() for n in dir(moe_utils) if n.startswith("get_default_")]
    router = TopKRouter(config, *groups)
    router.expert_bias.fill_(4.01)
    Float16Module(config, router)
    return plain(router.get_buffer("expert_bias")[0])
