"""If a process that writes a checkpoint dies, the save waits for it forever.

`dead_writers` turns that into a failed write. In some releases a failed write raises on one rank
only, which hangs the other ranks, and `lone_error` tells them.
"""

from __future__ import annotations

from ....fix import Damage, Fix, Releases, Target, When
from . import dead_writers, lone_error
from .dead_writers import ID, STRATEGIES, WRITER

FINALIZE = "save_state_dict_async_finalize(storage_writer, global_metadata, dist_wrapper)"


FIX = Fix(
    id=ID,
    damage=Damage.HANG,
    symptom="Saving a checkpoint hangs forever if a writer is killed, or psutil is missing",
    example="When a writer process dies before it reports, the save hangs. It should raise.",
    checkpoints="The checkpoint that was being written when the job hung is incomplete. "
    "Earlier ones are sound.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.17")},
    triggers=[
        When(
            "save and ckpt_format == 'torch_dist'",
            only_if="a writer process is killed, or psutil is missing",
        )
    ],
    targets=[
        Target(
            dead_writers.wrap, f"{WRITER}:FileSystemWriterAsync.get_save_function_and_args(self)"
        ),
        Target(lone_error.wrap, f"{STRATEGIES}.state_dict_saver:{FINALIZE}", innermost=True),
    ],
)
