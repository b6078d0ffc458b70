"""Sends 8 tokens to an expert that has room for 4. The padding has the higher scores."""

from __future__ import annotations

from .._common import on_device
from . import _model

_model.require_padding_mask()

RANKS = 1
RIGHT = 4


def run() -> object:
    router = _model.build(moe_expert_capacity_factor=1.0).decoder.layers[0].mlp.router
    router.weight.data.copy_(on_device([[1, 0, 0, 0], [0, 0, 0, 0]]))
    hidden = on_device([[[1, 0, 0, 0]]] * 4 + [[[2, 0, 0, 0]]] * 4)
    probs, _ = router(hidden, hidden[..., 0] == 2)
    return int((probs[:4] > 0).sum())
