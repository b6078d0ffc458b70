"""`torch.distributed.scatter` scrambles non-contiguous tensors, and writes outside a view.

The backends copy memory as it lies, whatever the strides. We scatter from and into contiguous
copies. Both sides need it: equal layouts on the two sides can be right by accident.
"""

from __future__ import annotations

from ..fix import Fix, Function, Releases, Target
from ._shared import TORCH_GATHER
from ._views import with_contiguous_buffers

ID = "scatter-noncontiguous"


def wrap(original: Function) -> Function:
    return with_contiguous_buffers(original, ID, "scatter_list", output="tensor")


FIX = Fix(
    id=ID,
    symptom="torch.distributed.scatter scrambles a view, or overwrites the memory next to it",
    example="Scattering 1, 2, 3 into every second element of six zeros gives 1, 2, 3, 0, 0, 0. "
    "It should give 1, 0, 2, 0, 3, 0.",
    targets=[Target(wrap, "torch.distributed.distributed_c10d:scatter(tensor, scatter_list)")],
    affected={"torch": Releases("1.13")},
    bug=TORCH_GATHER,
    upstream="pending",
)
