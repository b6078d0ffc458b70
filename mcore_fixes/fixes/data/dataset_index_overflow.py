"""With numpy 2, merging indexed datasets past 2 GiB writes an index with wrong offsets.

Merged lengths are numpy's 32-bit integers, and numpy 2 no longer widens their sum. Where a probe
shows an overflow, we pass Python's integers.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

ID = "dataset-index-overflow"
LARGEST = 2**31 - 1


def wrap(original: Function) -> Function:
    @inspection(ID)
    def overflows(writer: Any, lengths: Any) -> bool:
        import numpy

        size: int = numpy.dtype(writer.dtype).itemsize
        if numpy.sum(lengths[:-1], dtype=numpy.int64) * size <= LARGEST:
            return False
        if not any(isinstance(length, numpy.integer) for length in lengths):
            return False
        with numpy.errstate(over="ignore"):
            return int(original(writer, [numpy.int32(LARGEST)] * 3)[-1]) != 2 * LARGEST * size

    def sequence_pointers(self: Any, sequence_lengths: Any, *args: Any, **kwargs: Any) -> Any:
        if overflows(self, sequence_lengths) and acts(
            ID, "the offsets of an index were to overflow 32 bits; widened them"
        ):
            sequence_lengths = list(map(int, sequence_lengths))
        return original(self, sequence_lengths, *args, **kwargs)

    return sequence_pointers


FIX = Fix(
    id=ID,
    damage=Damage.CORRUPT_FILE,
    symptom="With numpy 2, merging indexed datasets past 2 GiB writes a corrupt index",
    example="Merging five indices of 1 GiB each gives the offsets 0, 1, -2, -1, 0 GiB. They "
    "should be 0, 1, 2, 3, 4.",
    checkpoints="An index that is already written stays corrupt, so merge the data again. "
    "Checkpoints still load, but hold weights trained on misread data.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.15")},
    triggers=[When(only_if="the data was merged past 2 GiB under numpy 2")],
    targets=[
        Target(
            wrap,
            "megatron.core.datasets.indexed_dataset:"
            "_IndexWriter._sequence_pointers(self, sequence_lengths)",
        )
    ],
    report=f"{MEGATRON_LM}/issues/1672",
    every_rank=False,
)
