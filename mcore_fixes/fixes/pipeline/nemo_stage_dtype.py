"""NeMo GPT pretraining hangs in the sanity check with pipeline parallelism and `bias=false`.

Only NeMo's fused bias-dropout-add casts the fp32 residual down, so without it a stage outputs
fp32 while the next one posts a 16-bit buffer. These releases send through apex or megatron-core
0.1 and 0.2, where the sender is not told the dtype. We cast at the end of the stage. Casting in
the unfused function instead would change PP=1 runs, which work.
"""

from __future__ import annotations

import inspect
import sys
from typing import TYPE_CHECKING, Any

from ...engine import unwrapping
from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, NotNeeded, Releases, Target, When
from ._messages import NEMO_HANG, describe_cast

if TYPE_CHECKING:
    from torch import dtype

ID = "nemo-stage-dtype"
MODULE = "nemo.collections.nlp.modules.common.megatron.transformer"


def wrap(original: Function) -> Function:
    stage_class = sys.modules[MODULE].ParallelTransformer
    constructor = unwrapping.look_beneath(stage_class.__init__, "__init__", stage_class)
    if "config" in inspect.signature(constructor).parameters:
        raise NotNeeded("This NeMo sends through a megatron-core that pipeline-dtype covers.")

    def forward(self: object, *args: Any, **kwargs: Any) -> Any:
        output = original(self, *args, **kwargs)
        posted = _find_other_posted_dtype(self, output)
        if posted is not None and should_fix(ID, describe_cast(output.dtype, posted)):
            return output.to(posted)
        return output

    return forward


@never_raises(ID)
def _find_other_posted_dtype(transformer: Any, output: object) -> dtype | None:
    """The dtype that the next stage posts, if there is a next stage and the output has another."""
    import torch

    parallel_state = sys.modules[MODULE].parallel_state  # apex's, or megatron-core's
    if not isinstance(output, torch.Tensor) or len(transformer.layers) == 0:
        return None
    # The layers' dtype and the one that is posted both come from `precision`.
    posted: dtype = getattr(transformer.layers[0], "dtype", output.dtype)
    if posted == output.dtype or not parallel_state.model_parallel_is_initialized():
        return None
    if parallel_state.get_pipeline_model_parallel_world_size() == 1:
        return None
    # `post_process` alone does not tell: an encoder's last stage has it, and the decoder follows.
    is_last = transformer.post_process and parallel_state.is_pipeline_last_stage(
        ignore_virtual=True
    )
    return None if is_last else posted


FIX = Fix(
    id=ID,
    damage=Damage.HANG,
    symptom="NeMo GPT training hangs in the sanity check with pipeline parallelism and bias=false",
    example="At PP=2 with precision=bf16, bias=false and no bias fusions, the first stage hands "
    "on torch.float32. It should hand on torch.bfloat16, which the next stage posts.",
    checkpoints="A job that hung or aborted has left sound checkpoints. If it ran on, they "
    "still load, but hold weights trained on misread activations.",
    affected={"nemo-toolkit": Releases("1.15", fixed_in="1.21")},
    triggers=[
        When(
            "nemo_1 and pipeline_model_parallel_size > 1 and (bf16 or fp16) and "
            "not bias_dropout_fusion",
            only_if="the model is NeMo's own transformer, not megatron-core's",
        )
    ],
    targets=[Target(wrap, f"{MODULE}:ParallelTransformer.forward(self)")],
    report=NEMO_HANG,
    upstream_note="pending; from NeMo 1.21 the same bug is pipeline-dtype's to cure",
)
