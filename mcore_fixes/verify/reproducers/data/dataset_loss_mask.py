"""Reads a sample whose last two labels are padding, and then one without any."""

from __future__ import annotations

from .._common import plain
from . import _dataset

RANKS = 1
RIGHT = [1, 1, 1, 1]


def run() -> object:
    _, without_padding = _dataset.samples([1, 2, 3, 8, 8, 4, 5, 6, 7], pad=8, eod=9)
    return plain(without_padding["loss_mask"])
