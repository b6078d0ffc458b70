"""`torch.distributed.gather` silently scrambles non-contiguous tensors.

The backends copy memory as it lies, whatever the strides. We gather from and into contiguous
copies. Both sides need it: equal layouts on the two sides can be right by accident.
"""

from __future__ import annotations

from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import in_torch_distributed
from ._views import Collective, with_contiguous_copies

ID = "gather-noncontiguous"
WRONG_ON_GLOO = Releases("1.13", fixed_in="2.9")  # NCCL has the bug, or raises, in all releases


def wrap(original: Function) -> Function:
    takes_input_view = not WRONG_ON_GLOO.include_installed("torch")
    gather = Collective(
        ID,
        list_name="gather_list",
        writes_the_list=True,
        gloo_takes_view=lambda is_listed: is_listed or takes_input_view,
    )
    return with_contiguous_copies(original, gather)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="torch.distributed.gather scrambles a transposed or sliced tensor",
    example="Rank 1 gathers [[1,2,3],[4,5,6]].t(), and the root gets [[1,2],[3,4],[5,6]]. It "
    "should get [[1,4],[2,5],[3,6]].",
    checkpoints="Existing checkpoints still load. If your own code gathered a tensor in order "
    "to save it, the saved values may be scrambled.",
    affected={"torch": Releases("1.13")},
    triggers=[When(only_if="some code gathers a non-contiguous tensor")],
    targets=[Target(wrap, *in_torch_distributed("gather(tensor, gather_list)"))],
    report="https://github.com/pytorch/pytorch/pull/159549",
    upstream_note="gloo is fixed; on NCCL, torch 2.9 raises for the input and 2.16 for gather_list",
    shows_on_gloo=WRONG_ON_GLOO,
    needs_own_code=True,
)
