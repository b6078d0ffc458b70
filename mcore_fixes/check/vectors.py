"""Arithmetic on sketches, in plain Python."""

from __future__ import annotations

import math
import operator
import struct
import sys
from array import array
from typing import NamedTuple, Sequence

Vector = Sequence[float]


class Deviation(NamedTuple):
    """Of a vector from its reference. All three are relative to the reference's norm."""

    distance: float
    scale: float
    scatter: float  # the part of the distance that no scale explains


def unpack(content: bytes) -> Vector:
    return struct.unpack(f"<{len(content) // 4}f", content)


def add_up(vectors: Sequence[Vector]) -> Vector:
    return vectors[0] if len(vectors) == 1 else list(map(sum, zip(*vectors)))


def add_up_packed(contents: Sequence[bytes]) -> Vector:
    """Unpacking each of a thousand ranks' vectors by itself would take twice as long."""
    if len(contents) == 1:
        return unpack(contents[0])
    values, length = array("f", b"".join(contents)), len(contents[0]) // 4
    if sys.byteorder == "big":
        values.byteswap()
    return [sum(values[index::length]) for index in range(length)]


def norm(vector: Vector) -> float:
    return math.hypot(*vector)


def is_finite(vector: Vector) -> bool:
    return math.isfinite(sum(vector))


def compare(vector: Vector, reference: Vector, floor: float = 0) -> Deviation:
    """A reference that is smaller than `floor` counts as that large."""
    size, difference = max(norm(reference), floor), math.dist(vector, reference)
    if size == 0:
        return Deviation(1.0 if difference else 0.0, scale=1.0, scatter=1.0 if difference else 0.0)
    along = sum(map(operator.mul, map(operator.sub, vector, reference), reference)) / size**2
    distance = difference / size
    return Deviation(distance, 1 + along, math.sqrt(max(distance**2 - along**2, 0)))
