"""Reads a sample whose last two labels are padding, and then one without any."""

from __future__ import annotations

from typing import Any

from .._common import plain
from . import _dataset

RANKS = 1
RIGHT = [1, 1, 1, 1]


def run() -> Any:
    return plain(_dataset.samples([1, 2, 3, 8, 8, 4, 5, 6, 7], pad=8, eod=9)[1]["loss_mask"])
