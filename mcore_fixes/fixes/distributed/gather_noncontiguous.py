"""`torch.distributed.gather` silently scrambles non-contiguous tensors.

The backends copy memory as it lies, whatever the strides. We gather from and into contiguous
copies. Both sides need it: equal layouts on the two sides can be right by accident.
"""

from __future__ import annotations

from ...fix import Fix, Function, Releases, Target
from .._upstream import in_torch_distributed
from ._views import with_contiguous_buffers

ID = "gather-noncontiguous"


def wrap(original: Function) -> Function:
    return with_contiguous_buffers(original, ID, "gather_list", writes_the_list=True)


FIX = Fix(
    id=ID,
    symptom="torch.distributed.gather scrambles a transposed or sliced tensor",
    example="Rank 1 gathers [[1,2,3],[4,5,6]].t(), and the root gets [[1,2],[3,4],[5,6]]. It "
    "should get [[1,4],[2,5],[3,6]].",
    targets=[Target(wrap, *in_torch_distributed("gather(tensor, gather_list)"))],
    affected={"torch": Releases("1.13", "2.8")},
    bug="https://github.com/pytorch/pytorch/pull/159549",
    upstream="gloo is fixed; on NCCL, torch 2.9 raises for the input and 2.16 for gather_list",
    trigger="depends('code that gathers a non-contiguous tensor')",
)
