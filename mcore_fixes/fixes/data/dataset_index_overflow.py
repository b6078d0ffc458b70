"""With numpy 2, merging indexed datasets past 2 GiB writes an index with wrong offsets.

Merged lengths are numpy's 32-bit integers, and numpy 2 no longer widens their sum. Where a probe
shows an overflow, we pass Python's integers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from ...engine import unwrapping
from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from megatron.core.datasets.indexed_dataset import _IndexWriter

ID = "dataset-index-overflow"
MESSAGE = (
    "The offsets of this dataset's index would overflow 32 bits. The fix widens them. Merge again "
    "any dataset of this size that was merged without the fix."
)
INT32_MAX = 2**31 - 1


def wrap(original: Function) -> Function:
    def _sequence_pointers(
        self: _IndexWriter, sequence_lengths: Sequence[int], *args: Any, **kwargs: Any
    ) -> Any:
        if _overflows(original, self, sequence_lengths) and should_fix(ID, MESSAGE):
            sequence_lengths = list(map(int, sequence_lengths))
        return original(self, sequence_lengths, *args, **kwargs)

    return _sequence_pointers


@never_raises(ID)
def _overflows(compute_pointers: Function, writer: _IndexWriter, lengths: Sequence[int]) -> bool:
    import numpy

    item_size = numpy.dtype(writer.dtype).itemsize
    if numpy.sum(lengths[:-1], dtype=numpy.int64) * item_size <= INT32_MAX:
        return False
    if not any(isinstance(length, numpy.integer) for length in lengths):
        return False
    upstream = unwrapping.look_beneath(compute_pointers, "_sequence_pointers")
    with numpy.errstate(over="ignore"):
        pointers = upstream(writer, [numpy.int32(INT32_MAX)] * 3)
    return int(pointers[-1]) != 2 * INT32_MAX * item_size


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
    needs_own_code=True,
)
