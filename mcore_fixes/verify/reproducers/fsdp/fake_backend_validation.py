"""Validates shards of 2, 2, 2 and 4 rows as the last rank of a fake group."""

from __future__ import annotations

from types import ModuleType

from .._common import load_uneven_dtensor, start_fake_group, uneven_rows, world_mesh

RANKS = 1
BACKEND = "fake"
RIGHT = "passes"
load = load_uneven_dtensor


def run(uneven_dtensor: ModuleType) -> object:
    start_fake_group(rank=3, size=4)
    try:
        uneven_dtensor.validate_uneven_dtensor(uneven_rows(world_mesh(), local=4, whole=10))
    except AssertionError:
        return "AssertionError"
    return "passes"
