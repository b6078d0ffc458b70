"""Routes two sequences of 2 tokens and of 1, whose mean length is 1.5."""

from __future__ import annotations

from megatron.core import parallel_state
from megatron.core.transformer.moe.router import TopKRouter

from .. import Absent
from .._common import on_device, parameters_of, plain
from . import _router

RANKS = 1
RIGHT = 1

if "padding_mask" not in parameters_of(TopKRouter.forward, "forward"):
    raise Absent("This release's router takes no padding mask.")


def run() -> object:
    parallel_state.initialize_model_parallel()
    router = _router.make(moe_router_load_balancing_type="seq_aux_loss", moe_aux_loss_coeff=1.0)
    is_padding = on_device([[0, 0], [0, 1]]).bool()
    tokens = on_device([1, 0]).repeat(2, 2, 1)
    # Each sequence counts by the square of its length over the mean length.
    by_the_formula = ((2 / 1.5) ** 2 + (1 / 1.5) ** 2) / 2
    return plain(
        _router.relative_gradient(router, tokens, padding_mask=is_padding) / by_the_formula
    )
