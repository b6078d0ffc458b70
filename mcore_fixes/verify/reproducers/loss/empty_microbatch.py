"""Runs the schedule with a wholly masked microbatch, and MTP's loss without a target."""

from __future__ import annotations

from contextlib import suppress

from .. import Absent, _models, _mtp

RANKS = 1
RIGHT = 2


def run() -> object:
    config = _models.start()
    microbatches = [_models.Microbatch([4], loss_mask=[1]), _models.Microbatch([9], loss_mask=[0])]
    gradient = _models.masked_gradient(config, microbatches)
    with suppress(Absent):
        gradient += _mtp.gradient(config, [9, 9], [1, 0])
    return "NaN" if gradient.isnan() else _models.mean_over_ranks(gradient)
