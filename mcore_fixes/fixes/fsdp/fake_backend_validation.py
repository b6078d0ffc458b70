"""Megatron-FSDP asserts under the fake process group, which blocks memory profiling.

`validate_uneven_dtensor` checks shard boundaries with collectives. Fake ones return only the
local values, so a right tensor looks wrong. We skip the check for a tensor sharded over a fake
group, and for no other.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import NOT_INVOLVED, Damage, Fix, Function, Releases, Target, When
from .._backends import is_fake
from .._upstream import MEGATRON_LM
from ._packages import UNEVEN_DTENSOR

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

ID = "fake-backend-validation"
MESSAGE = (
    "Megatron-FSDP validates a DTensor with collectives, which give wrong answers on a fake "
    "process group. The fix skips the validation there."
)


def wrap(original: Function) -> Function:
    def validate_uneven_dtensor(dtensor: DTensor, *args: Any, **kwargs: Any) -> Any:
        if _is_sharded_over_a_fake_group(dtensor) and should_fix(ID, MESSAGE):
            return None
        return original(dtensor, *args, **kwargs)

    return validate_uneven_dtensor


@never_raises(ID)
def _is_sharded_over_a_fake_group(dtensor: DTensor) -> bool:
    from torch.distributed import get_backend

    # The check communicates only along the mesh dimensions that shard the tensor.
    mesh_dims = [i for i, placement in enumerate(dtensor.placements) if hasattr(placement, "dim")]
    return any(is_fake(get_backend(dtensor.device_mesh.get_group(dim))) for dim in mesh_dims)


FIX = Fix(
    id=ID,
    damage=Damage.CRASH,
    symptom="Megatron-FSDP fails with 'DTensor chunk metadata' assertions on the fake backend",
    example="On a fake group of 4 with shards of 2, 2, 2 and 4 rows, rank 3 raises "
    "AssertionError. Every rank should pass.",
    checkpoints=NOT_INVOLVED,
    affected={"megatron-core": Releases("0.14"), "megatron-fsdp": Releases("0.1")},
    triggers=[When("use_megatron_fsdp and fake_process_group")],
    targets=[
        Target(wrap, f"{m}:validate_uneven_dtensor(dtensor)", innermost=True)
        for m in UNEVEN_DTENSOR
    ],
    report=f"{MEGATRON_LM}/pull/3686",
    upstream_note="pending; the skip in megatron-core 0.17 and megatron-fsdp 0.4 is incomplete",
    every_rank=False,
)
