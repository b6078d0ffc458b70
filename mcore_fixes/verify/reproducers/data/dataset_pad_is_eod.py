"""Reads a sample with the end of a document, from a tokenizer that pads with that token."""

from __future__ import annotations

from .._common import plain
from . import _dataset

RANKS = 1
RIGHT = [5, 6, 9, 7]


def run() -> object:
    return plain(_dataset.samples([5, 6, 9, 7, 8], pad=9, eod=9)[0]["tokens"])
