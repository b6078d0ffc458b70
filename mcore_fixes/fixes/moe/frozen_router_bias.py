"""A frozen router's expert bias keeps moving, and an adapter is saved without it.

We put the bias of each frozen router back after the update, if the model has adapters and the
trainer does not save the bias with them. Otherwise the balancing goes on, and should a checkpoint
still leave out the bias that has moved, we add it.
"""

from __future__ import annotations

import re
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Sequence
from weakref import WeakSet

from ...engine.gate import is_chosen, never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, list_modules
from .._probing import probe
from .._upstream import FINALIZE, SERIALIZATION

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from megatron.core.transformer import TransformerConfig

ID = "frozen-router-bias"
# As peft, NeMo and Megatron-Bridge name them: lora_A.weight, or adapter.linear_in.weight.
ADAPTER_NAME = re.compile(r"(^|[._])(lora|dora|adapters?)[._]", re.IGNORECASE)
BRIDGES_CHECKPOINTING = "megatron.bridge.training.checkpointing"
BIAS_NAME = "router.expert_bias"
WOULD_BE_LOST = (
    "A router's weight is frozen, but its expert bias would move in every step, and be left out "
    "of the adapter's checkpoint. The fix keeps the bias as it is."
)
CHOSEN = (
    "A router's weight is frozen, but its expert bias would move in every step. The fix keeps the "
    "bias as it is, because MCORE_FIXES_ENABLE asks for that."
)
LEFT_OUT = (
    "A frozen router's expert bias has moved, and this checkpoint would hold only what trains. The "
    f"fix saves the bias too, under its usual key. Load it with the rest, or set "
    f"MCORE_FIXES_ENABLE={ID} to keep it from moving."
)

_chunks_with_moved_bias: WeakSet[Module] = WeakSet()


def wrap_update(original: Function) -> Function:
    def _update_router_expert_bias(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(("model", "config"), args, kwargs)
        model = arguments.get("model")
        biases = _find_frozen_biases(model, arguments.get("config"))
        if not biases:
            return original(*args, **kwargs)
        message = CHOSEN if is_chosen(ID) else _would_be_lost(model) and WOULD_BE_LOST
        if not (message and should_fix(ID, message)):
            _chunks_with_moved_bias.update(model)
            return original(*args, **kwargs)
        before = [bias.clone() for bias in biases]
        result = original(*args, **kwargs)
        for bias, values in zip(biases, before):
            bias.copy_(values)
        return result

    return _update_router_expert_bias


@never_raises(ID)
def _find_frozen_biases(model: Sequence[Module], config: TransformerConfig) -> list[Tensor]:
    if not config.moe_router_bias_update_rate:
        return []
    return [
        router.expert_bias
        for chunk in model
        for router in list_modules(chunk, _has_expert_bias)
        if not router.weight.requires_grad
        and not getattr(router, "frozen_expert_bias", False)  # which Megatron heeds from 0.19
    ]


def _has_expert_bias(module: Module) -> bool:
    return getattr(module, "expert_bias", None) is not None


@never_raises(ID)
def _would_be_lost(model: Sequence[Module]) -> bool:
    trained = [name for c in model for name, p in c.named_parameters() if p.requires_grad]
    # A stage on which nothing trains belongs to a model whose adapters are on other stages.
    has_adapters = not trained or any(map(ADAPTER_NAME.search, trained))
    bridge = sys.modules.get(BRIDGES_CHECKPOINTING)
    return has_adapters and not (
        bridge and _keeps_bias(bridge.apply_peft_adapter_filter_to_state_dict)
    )


@probe(ID)
def _keeps_bias(filter_state_dict: Function) -> bool:
    no_adapters = SimpleNamespace(adapter_key_filter=lambda name: False)
    return bool(filter_state_dict({"model": {f"mlp.{BIAS_NAME}": 0}}, no_adapters)["model"])


def wrap_save(original: Function) -> Function:
    def save(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(["sharded_state_dict"], args, kwargs)
        state = arguments.get("sharded_state_dict")
        left_out = _find_biases_left_out(state) if _chunks_with_moved_bias else None
        if left_out and should_fix(ID, LEFT_OUT):
            arguments["sharded_state_dict"] = {**state, BIAS_NAME: left_out}
        return arguments.pass_to(original)

    return save


@never_raises(ID)
def _find_biases_left_out(state: dict[str, Any]) -> list[object]:
    """Those of the chunks whose weights are in the state."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    saved = list(nested_values(state))
    if any(str(getattr(each, "key", "")).endswith(BIAS_NAME) for each in saved):
        return []
    addresses = {
        each.data.data_ptr() for each in saved if hasattr(getattr(each, "data", None), "data_ptr")
    }
    left_out = []
    for chunk in _chunks_with_moved_bias:
        if any(parameter.data_ptr() in addresses for parameter in chunk.parameters()):
            model: Any = chunk
            while hasattr(model, "module"):  # whose names would begin with "module."
                model = model.module
            entries = model.sharded_state_dict().items()
            left_out += [entry for name, entry in entries if name.endswith(BIAS_NAME)]
    return left_out


FIX = Fix(
    id=ID,
    damage=Damage.LOST_STATE,
    symptom="A frozen router's expert bias keeps moving, and an adapter is saved without it",
    example="A frozen router sends every token to the first of two experts, at an update rate of "
    "0.5. After one step its bias is -0.5, 0.5. It should stay 0, 0.",
    checkpoints="Existing checkpoints still load. An adapter from an affected run was trained with "
    "other routing than it gets on the base model, unless the bias was saved with it.",
    affected={"megatron-core": Releases("0.11")},
    requires="num_experts and moe_router_enable_expert_bias and moe_router_bias_update_rate",
    triggers=[
        When("megatron_bridge and peft", releases=Releases("0.16", fixed_in="0.20")),
        When(only_if="the router's weight is frozen, as under LoRA, and its bias is not saved"),
    ],
    targets=[
        Target(wrap_update, f"{FINALIZE}:_update_router_expert_bias(model, config)"),
        Target(wrap_save, f"{SERIALIZATION}:save(sharded_state_dict)"),
    ],
    report="https://github.com/modelscope/mcore-bridge/issues/195",
    opt_in=f"To keep the bias still even where it is saved, set MCORE_FIXES_ENABLE={ID}. The "
    "patch always does that, so it is applied only when it is named.",
)
