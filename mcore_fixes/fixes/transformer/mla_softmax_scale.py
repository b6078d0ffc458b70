"""Multi-latent attention scales its logits wrongly, through two bugs.

It ignores the config's `softmax_scale`. And up to 0.13 it takes YaRN's factor from `mscale`, where
the model's definition has `mscale_all_dim`. We correct the scale once the layer is built.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from megatron.core.transformer.multi_latent_attention import MultiLatentAttention

ID = "mla-softmax-scale"
TRANSFORMER = "megatron.core.transformer"
ABSORBED = f"{TRANSFORMER}.experimental_attention_variant.absorbed_mla"
TAKES_THE_WRONG_MSCALE = Releases(fixed_in="0.14")


def wrap(original: Function) -> Function:
    def __init__(self: MultiLatentAttention, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        right = _find_right_scale(self)
        if right is None:
            return
        message = (
            f"Multi-latent attention would scale its logits by {self.softmax_scale:.6g}, but the "
            f"config's softmax_scale and mscale_all_dim ask for {right:.6g}. The fix uses that."
        )
        if should_fix(ID, message):
            ratio = right / self.softmax_scale
            for module in self.modules():  # Transformer Engine has one for each of its backends
                if isinstance(vars(module).get("softmax_scale"), float):
                    vars(module)["softmax_scale"] *= ratio

    return __init__


@never_raises(ID)
def _find_right_scale(attention: MultiLatentAttention) -> float | None:
    """None if the scale is right, or is one that the bugs do not explain."""
    config, found = attention.config, attention.softmax_scale

    def square_of_yarns_factor(mscale: float) -> float:
        return (1 + 0.1 * mscale * math.log(max(config.rotary_scaling_factor, 1))) ** 2

    usual = attention.q_head_dim**-0.5
    asked = getattr(config, "softmax_scale", None)
    right: float = (asked or usual) * square_of_yarns_factor(config.mscale_all_dim)
    wrong = [usual * square_of_yarns_factor(m) for m in (config.mscale, config.mscale_all_dim)]
    # A converter may have put the final scale into the config, with YaRN's factor in it.
    if math.isclose(found, right) or math.isclose(found, asked or 0, rel_tol=1e-4):
        return None
    return right if any(math.isclose(found, each) for each in wrong) else None


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Multi-latent attention ignores softmax_scale, and takes the wrong factor for YaRN",
    example="With heads of 4 channels and softmax_scale=0.125, the logits are scaled by 0.5. They "
    "should be scaled by 0.125.",
    checkpoints="Existing checkpoints still load, but were trained with the other scale, so their "
    "loss jumps. To go on as before, disable the fix.",
    affected={"megatron-core": Releases("0.10", fixed_in="0.21")},
    requires="multi_latent_attention",
    triggers=[
        When(only_if="the model's config sets softmax_scale"),
        When(releases=TAKES_THE_WRONG_MSCALE, only_if="mscale differs from mscale_all_dim"),
    ],
    check_finds=("layer",),
    targets=[
        Target(wrap, f"{TRANSFORMER}.multi_latent_attention:MultiLatentAttention.__init__(self)"),
        Target(wrap, f"{ABSORBED}:AbsorbedMLASelfAttention.__init__(self)", optional=True),
    ],
    report=f"{MEGATRON_LM}/issues/3698",
)
