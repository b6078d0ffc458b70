"""Megatron scores a group of experts in another way than the converted model does.

It sums a group's best `topk // group_topk` experts. DeepSeek-V3 and its kin sum the best two, and
DeepSeek-V2 takes the best one. Megatron has no option for that, so we stop the conversion.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, When
from ._converting import MODEL_BRIDGE, correcting, list_targets, refuse

ID = "bridge-group-routing"
BY_THE_BEST_TWO = "deepseek_v3 exaone_moe glm4_moe glm4_moe_lite kimi_k2 nemotron_h"
SCORED_BY = {"deepseek_v2": 1, **dict.fromkeys(BY_THE_BEST_TWO.split(), 2)}


def wrap(original: Function) -> Function:
    return correcting(original, _correct)


def _correct(original: Any, converted: Any) -> None:
    message = _describe_difference(original, converted)
    if message and should_fix(ID, f"{message} The fix stops the conversion."):
        raise refuse(ID, message)


@never_raises(ID)
def _describe_difference(original: Any, converted: Any) -> str:
    right = SCORED_BY.get(getattr(original, "model_type", ""))
    if not (right and converted.moe_router_group_topk and converted.moe_router_num_groups):
        return ""
    topk, groups = converted.moe_router_topk, converted.moe_router_group_topk
    if groups >= converted.moe_router_num_groups or topk // groups == right:
        return ""
    return (
        f"With num_experts_per_tok={topk} and topk_group={groups}, Megatron would score a group by "
        f"its best {topk // groups} experts, and the original scores it by its best {right}. So "
        "many tokens would go to other experts."
    )


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Group-limited routing sends tokens to other experts than the original model does",
    example="With 8 experts from 2 groups, Megatron scores a group by its best 4, and the "
    "converter accepts that. It should refuse, since the original takes the best 2.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-bridge": Releases()},
    requires="megatron_bridge and moe_router_group_topk",
    triggers=[
        When(only_if="the model is DeepSeek-V2, or does not take two experts for each group")
    ],
    check_finds=("layer",),
    targets=list_targets(wrap),
    patch_changes=MODEL_BRIDGE,
)
