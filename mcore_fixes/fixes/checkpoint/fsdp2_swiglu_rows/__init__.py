"""Under torch's FSDP2, the rows of SwiGLU's first layer are saved and loaded out of order.

Megatron takes the first half of each rank's rows for the gate's, and the second for the value's.
That is true of a TP shard, but FSDP2 cuts the TP shard again. `sharding` gives each piece its true
place. `old_files` recognises what was written without that, and reads it in the right order.
"""

from __future__ import annotations

from ....fix import Damage, Fix, Releases, Target, When
from ..._upstream import MEGATRON_LM
from . import old_files, sharding
from .sharding import ID, WRITES_OUT_OF_ORDER

MLP = "megatron.core.transformer.mlp"
PLANNER = "megatron.core.dist_checkpointing.strategies.torch:MCoreLoadPlanner"

FIX = Fix(
    id=ID,
    damage=Damage.CORRUPT_FILE,
    symptom="SwiGLU's rows are scrambled when a checkpoint moves to or from torch's FSDP2",
    example="A checkpoint that FSDP2 wrote at DP=2 loads elsewhere as the rows 0, 1, 4, 5, 2, 3, "
    "6, 7. They should be in order.",
    checkpoints="Existing checkpoints resume as before, and now also load rightly in other "
    "layouts. A run that had loaded scrambled rows has trained from those.",
    affected={"megatron-core": Releases("0.10")},
    requires="swiglu",
    triggers=[
        When(
            "use_torch_fsdp2",
            releases=WRITES_OUT_OF_ORDER,
            only_if="a checkpoint is loaded in another layout than saved it",
        ),
        When(
            "load", only_if="torch's FSDP2 wrote the checkpoint, on megatron-core 0.18 or earlier"
        ),
    ],
    targets=[
        Target(
            sharding.wrap_tensor,
            "megatron.core.utils:make_tp_sharded_tensor_for_checkpoint(tensor)",
        ),
        Target(
            sharding.wrap_factory,
            f"{MLP}:apply_swiglu_sharded_factory(original_sh_ten, sharded_offsets)",
        ),
        Target(old_files.wrap, f"{PLANNER}.create_local_plan(self)"),
    ],
    report=f"{MEGATRON_LM}/issues/2769",
    upstream_note="0.19 writes the rows in order, and still misreads the older files",
)
