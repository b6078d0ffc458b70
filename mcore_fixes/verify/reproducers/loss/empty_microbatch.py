"""Runs the schedule with a wholly masked microbatch, and MTP's loss without a target."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from .. import Absent, _models, _mtp

RANKS = 1
RIGHT = 2


def run() -> Any:
    config = _models.start()
    gradient = _models.masked_gradient(config, [([4], [1]), ([9], [0])])
    with suppress(Absent):
        gradient += _mtp.gradient(config, [9, 9], [1, 0])
    return "NaN" if gradient.isnan() else _models.mean_over_ranks(gradient)
