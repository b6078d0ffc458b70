"""The offloaded optimizer does not wait for the new weights to reach the GPU.

It copies them on one stream, and then waits for the other. We then wait for the right one.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix_uncounted
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._upstream import OFFLOADED_OPTIMIZER

ID = "offload-copy-stream"


def wrap(original: Function) -> Function:
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _wait_for_the_copies(self)
        return result

    return step


@never_raises(ID)
def _wait_for_the_copies(optimizer: Any) -> None:
    """The GPU waits, and the host does not."""
    import torch

    if optimizer.cpu_optimizers and should_fix_uncounted(ID):
        optimizer._h2d_stream.record_event().wait(torch.cuda.current_stream())


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With overlapped offloading, the next forward pass can read the old weights",
    example="After the step, nothing waits for the stream that copies the new weights. The model's "
    "stream should.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.12", fixed_in="0.16")},
    triggers=[When("optimizer_cpu_offload and overlap_cpu_optimizer_d2h_h2d")],
    targets=[
        Target(
            wrap, f"{OFFLOADED_OPTIMIZER}.step(self)", only_if="self.overlap_cpu_optimizer_d2h_h2d"
        )
    ],
    observable=False,
)
