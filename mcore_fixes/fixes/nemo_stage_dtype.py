"""NeMo GPT pretraining hangs in the sanity check with pipeline parallelism and `bias=false`.

Only NeMo's fused bias-dropout-add casts the fp32 residual down, so without it a stage outputs
fp32 while the next one posts a 16-bit buffer. These releases send through apex or megatron-core
0.1 and 0.2, where the sender is not told the dtype. We cast at the end of the stage. Casting in
the unfused function instead would change PP=1 runs, which work.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

from ..fix import Fix, Function, NotNeeded, Releases, Target
from ..log import announce
from ._shared import NEMO_HANG

ID = "nemo-stage-dtype"
MODULE = "nemo.collections.nlp.modules.common.megatron.transformer"


def wrap(original: Function) -> Function:
    import torch

    nemo = sys.modules[MODULE]
    if "config" in inspect.signature(nemo.ParallelTransformer.__init__).parameters:
        raise NotNeeded("sends through a megatron-core that pipeline-dtype covers")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(self, *args, **kwargs)
        if isinstance(output, torch.Tensor) and len(self.layers) > 0:
            # The layers' dtype and the one that is posted both come from `precision`.
            posted = getattr(self.layers[0], "dtype", output.dtype)
            if output.dtype != posted and _feeds_another_stage(self, nemo.parallel_state):
                announce(
                    ID,
                    f"a pipeline stage produced {output.dtype} for a receiver that posts "
                    f"{posted}; cast it to {posted}",
                )
                return output.to(posted)
        return output

    return forward


def _feeds_another_stage(transformer: Any, parallel_state: Any) -> bool:
    # `post_process` alone does not tell: a Perceiver's inner blocks lack it at PP=1, and an
    # encoder's last stage has it although the decoder follows.
    if not parallel_state.model_parallel_is_initialized():
        return False
    return parallel_state.get_pipeline_model_parallel_world_size() > 1 and not (
        transformer.post_process and parallel_state.is_pipeline_last_stage(ignore_virtual=True)
    )


FIX = Fix(
    id=ID,
    symptom="NeMo GPT training hangs in the sanity check with pipeline parallelism and bias=false",
    example="At PP=2 with precision=bf16, bias=false and no bias fusions, the first stage hands "
    "on torch.float32. It should hand on torch.bfloat16, which the next stage posts.",
    targets=[Target(wrap, f"{MODULE}:ParallelTransformer.forward(self)")],
    affected={"nemo-toolkit": Releases("1.15", "1.20")},
    bug=NEMO_HANG,
    upstream="pending; from NeMo 1.21 the same fault is pipeline-dtype's to cure",
)
