"""Runs the schedule with a wholly masked microbatch, and MTP and a router without a token."""

from __future__ import annotations

from contextlib import suppress

from torch import Tensor

from .... import projects
from ....fixes.loss.empty_microbatch import ROUTER_DIVIDES_BY_ZERO
from .. import Absent, _models, _mtp
from .._common import on_device

RANKS = 1
RIGHT = 2


def run() -> object:
    config = _models.start()
    microbatches = [_models.Microbatch([4], loss_mask=[1]), _models.Microbatch([9], loss_mask=[0])]
    gradient = _models.masked_gradient(config, microbatches)
    with suppress(Absent):
        gradient += _mtp.gradient(config, [9, 9], [1, 0])
    if not ROUTER_DIVIDES_BY_ZERO.start_after(projects.version("megatron-core")):
        gradient += _gradient_of_padding()
    return "NaN" if gradient.isnan() else _models.mean_over_ranks(gradient)


def _gradient_of_padding() -> Tensor:
    from ..moe import _router

    router = _router.make(moe_aux_loss_coeff=1.0)
    padding_mask = on_device([[1]]).bool()
    return _router.relative_gradient(router, on_device([[[1, 0]]]), padding_mask=padding_mask)
