"""A Mamba layer builds its input norm without the model's epsilon, so that gets 1e-5."""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

ID = "mamba-norm-epsilon"
DEFAULT = 1e-5


def wrap(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        right = _find_ignored_epsilon(self)
        message = (
            f"A Mamba layer's input norm would have an epsilon of {DEFAULT}, but the model's is "
            f"{right}. The fix gives it that."
        )
        if right is not None and should_fix(ID, message):
            self.norm.eps = right

    return __init__


@never_raises(ID)
def _find_ignored_epsilon(layer: Any) -> float | None:
    right: float = layer.config.layernorm_epsilon
    return right if getattr(layer.norm, "eps", None) == DEFAULT != right else None


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="A Mamba layer's separate input norm ignores layernorm_epsilon",
    example="With an epsilon of 1e-6, an input of 0.001 is normalized to 0.302. It should give "
    "0.707.",
    checkpoints="Existing checkpoints still load, but were trained with an epsilon of 1e-5 there. "
    "To go on as before, disable the fix.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.19")},
    triggers=[
        When(
            "mamba",
            only_if="the spec has a separate norm, as ModelOpt's has, and the epsilon is not 1e-5",
        )
    ],
    check_finds=("layer",),
    targets=[Target(wrap, "megatron.core.ssm.mamba_layer:MambaLayer.__init__(self)")],
    report=f"{MEGATRON_LM}/issues/5750",
)
