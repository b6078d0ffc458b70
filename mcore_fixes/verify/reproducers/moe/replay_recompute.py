"""Replays expert 0 without gradients, and then expert 1 with recompute. Asks which one trains."""

from __future__ import annotations

import torch

from . import _model

_model.require("moe_enable_routing_replay")

RANKS = 1
RIGHT = [1]


def run() -> object:
    from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

    recompute = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
    model = _model.build(moe_enable_routing_replay=True, **recompute)
    RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    for expert in (0, 1):
        RouterReplay.set_replay_data([torch.full((8, 1), expert).cuda()])
        with torch.set_grad_enabled(expert == 1):
            losses = _model.run(model)
    RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_BACKWARD)
    losses.sum().backward()
    experts = model.decoder.layers[0].mlp.experts.local_experts
    return [index for index, each in enumerate(experts) if each.linear_fc2.weight.grad.any()]
