"""A frozen router's expert bias keeps moving, and an adapter is saved without it.

We put the bias of each router with a frozen weight back after the update. This is opt-in, because
some recipes freeze the router and still want the balancing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from .._upstream import FINALIZE

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from megatron.core.transformer import TransformerConfig

ID = "frozen-router-bias"
MESSAGE = (
    "A router's weight is frozen, but its expert bias is updated in every step, and an adapter's "
    "checkpoint does not hold that bias. The fix keeps the bias as it is."
)


def wrap(original: Function) -> Function:
    def _update_router_expert_bias(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(("model", "config"), args, kwargs)
        biases = _find_frozen_biases(arguments.get("model"), arguments.get("config"))
        if not (biases and should_fix(ID, MESSAGE)):
            return original(*args, **kwargs)
        before = [bias.clone() for bias in biases]
        result = original(*args, **kwargs)
        for bias, values in zip(biases, before):
            bias.copy_(values)
        return result

    return _update_router_expert_bias


@never_raises(ID)
def _find_frozen_biases(model: Sequence[Module], config: TransformerConfig) -> list[Tensor]:
    from megatron.core.utils import get_attr_wrapped_model

    if not config.moe_router_bias_update_rate:
        return []
    return [
        module.expert_bias
        for chunk in model
        for module in get_attr_wrapped_model(chunk, "modules")()
        if getattr(module, "expert_bias", None) is not None
        and not module.weight.requires_grad
        and not getattr(module, "frozen_expert_bias", False)  # which Megatron heeds from 0.19
    ]


FIX = Fix(
    id=ID,
    damage=Damage.LOST_STATE,
    symptom="A frozen router's expert bias keeps moving, and an adapter is saved without it",
    example="A frozen router sends every token to the first of two experts, at an update rate of "
    "0.5. After one step its bias is -0.5, 0.5. It should stay 0, 0.",
    checkpoints="Existing checkpoints still load. An adapter from an affected run was trained with "
    "other routing than it gets on the base model, unless the bias was saved with it.",
    affected={"megatron-core": Releases("0.11")},
    triggers=[
        When(
            "num_experts and moe_router_enable_expert_bias and moe_router_bias_update_rate",
            only_if="the router's weight is frozen, as under LoRA",
        )
    ],
    targets=[Target(wrap, f"{FINALIZE}:_update_router_expert_bias(model, config)")],
    report="https://github.com/modelscope/mcore-bridge/issues/195",
    opt_in=True,
)
