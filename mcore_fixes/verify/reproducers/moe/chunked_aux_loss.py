"""Takes the z loss's gradient with four chunks, and without chunks."""

from __future__ import annotations

from .._common import plain
from . import _model

_model.require("mlp_chunks_for_training")

RANKS = 1
RIGHT = 1


def run() -> object:
    model, norms = _model.build(moe_z_loss_coeff=1.0), []
    for chunks in (4, 1):
        model.config.mlp_chunks_for_training = chunks
        model.zero_grad()
        (0 * _model.run(model)).sum().backward()
        norms.append(model.decoder.layers[0].mlp.router.weight.grad.norm())
    return plain(norms[0] / norms[1])
