"""Replays one token's route, with plain torch in place of Transformer Engine's fused router."""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch

from .._common import on_device, plain
from . import _model

_model.require("moe_enable_routing_replay")

RANKS = 1
RIGHT = [0, 0, 0.731, 0.269]


def kernel(logits: torch.Tensor, topk: int, **unused: Any) -> tuple[torch.Tensor, torch.Tensor]:
    best, indices = logits.topk(topk)
    probs = torch.zeros_like(logits).scatter(1, indices, best.softmax(1))
    return probs, probs > 0


def run() -> object:
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

    replay = RouterReplay()
    replay.set_target_indices(on_device([[2, 3]]).long())
    replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    with mock.patch.dict(vars(moe_utils), HAVE_TE=True, fused_topk_with_score_function=kernel):
        probs, _ = moe_utils.topk_routing_with_score_function(
            on_device([[3, 2, 1, 0]]), 2, fused=True, router_replay=replay
        )
    return plain(probs[0])
