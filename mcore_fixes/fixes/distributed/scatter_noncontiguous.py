"""`torch.distributed.scatter` scrambles non-contiguous tensors, and writes outside a view.

The backends copy memory as it lies, whatever the strides. We scatter from and into contiguous
copies. Both sides need it: equal layouts on the two sides can be right by accident.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import in_torch_distributed
from ._views import Collective, futures, with_contiguous_copies

if TYPE_CHECKING:
    from torch.distributed import Work

ID = "scatter-noncontiguous"


def wrap(original: Function) -> Function:
    scatter = Collective(
        ID, list_name="scatter_list", writes_the_list=False, gloo_takes_view=lambda is_listed: False
    )
    return with_contiguous_copies(original, scatter)


def wrap_get_future(original: Function) -> Function:
    """Whoever waits for gloo's own future wakes before its callbacks have written the view."""

    def get_future(self: Work, *args: Any, **kwargs: Any) -> Any:
        if futures and self in futures:
            return futures[self]
        return original(self, *args, **kwargs)

    return get_future


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="torch.distributed.scatter scrambles a view, or overwrites the memory next to it",
    example="Scattering 1, 2, 3 into every second element of six zeros gives 1, 2, 3, 0, 0, 0. "
    "It should give 1, 0, 2, 0, 3, 0.",
    checkpoints="Existing checkpoints still load. If your own code scattered a tensor in "
    "order to load it, later checkpoints were trained from scrambled values.",
    affected={"torch": Releases("1.13")},
    triggers=[When(only_if="some code scatters a non-contiguous tensor")],
    targets=[
        Target(wrap, *in_torch_distributed("scatter(tensor, scatter_list)")),
        Target(wrap_get_future, "torch.distributed.distributed_c10d:Work.get_future"),
    ],
    report="https://github.com/pytorch/pytorch/issues/24836",
    upstream_note="pending; on NCCL, torch 2.16 raises",
    needs_own_code=True,
)
