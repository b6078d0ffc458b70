"""With `moe_router_fusion`, the router neither replays nor records routes.

The fused kernel chooses the experts by itself. While a replay action is set we take the plain path.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, parameter_names
from ._router import MOE_UTILS

ID = "replay-fused-router"
MESSAGE = (
    "The fused router would ignore the routing replay. The fix turns that fusion off while a "
    "replay action is set."
)


def wrap(original: Function) -> Function:
    names = parameter_names(original)

    def topk_routing_with_score_function(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(names, args, kwargs)
        if not (arguments.get("fused") is True and should_fix(ID, MESSAGE)):
            return original(*args, **kwargs)
        arguments["fused"] = False
        wanted_indices = arguments.get("topk_indices")
        if wanted_indices is None:
            return arguments.pass_to(original)
        # The flex dispatchers get each token's experts from the kernel, beside all probabilities.
        arguments["dense_output"] = True
        probs, indices = arguments.pass_to(original)
        all_probs = probs.new_zeros(arguments.get("logits").shape).scatter(1, indices, probs)
        return all_probs, wanted_indices.copy_(indices)

    return topk_routing_with_score_function


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The fused router ignores routing replay",
    example="A token is replayed to experts 2 and 3, and gets the weights 0.731, 0.269, 0, 0. It "
    "should get 0, 0, 0.731, 0.269.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16")},
    triggers=[
        When(
            "num_experts and moe_router_fusion", only_if="the trainer uses Megatron's RouterReplay"
        )
    ],
    targets=[
        Target(
            wrap,
            f"{MOE_UTILS}:topk_routing_with_score_function(logits, topk)",
            only_if="router_replay.router_replay_action",
        )
    ],
)
