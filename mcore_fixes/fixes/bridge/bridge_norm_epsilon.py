"""The norms after attention and the MLP of Gemma and EXAONE 4 ignore the model's epsilon.

Megatron-Bridge builds them without one, so they get the default of 1e-5.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When

ID = "bridge-norm-epsilon"
DEFAULT = 1e-5
INIT = "TERowParallelLinearLayerNorm.__init__(self)"


def wrap(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        norm = getattr(self, "post_layernorm", None)
        right = getattr(kwargs.get("config"), "layernorm_epsilon", DEFAULT)
        message = (
            f"The norms after attention and the MLP would have an epsilon of {DEFAULT}, but the "
            f"model's is {right}. The fix gives them that."
        )
        if getattr(norm, "eps", None) == DEFAULT != right and should_fix(ID, message):
            self.post_layernorm.eps = right

    return __init__


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Gemma's norms after attention and the MLP have an epsilon of 1e-5 for 1e-6",
    example="Such a norm turns an input of 0.001 into 0.302. It should give 0.707.",
    checkpoints="Existing checkpoints still load, but were trained with another epsilon than the "
    "one that they get back in Hugging Face's format.",
    affected={"megatron-bridge": Releases()},
    triggers=[When("megatron_bridge", only_if="the model is a Gemma or EXAONE 4")],
    check_finds=("layer",),
    targets=[
        Target(
            wrap,
            f"megatron.bridge.models.common.te_layers:{INIT}",
            f"megatron.bridge.models.gemma.gemma2_provider:{INIT}",
            f"megatron.bridge.models.gemma.gemma3_provider:{INIT}",
        )
    ],
)
