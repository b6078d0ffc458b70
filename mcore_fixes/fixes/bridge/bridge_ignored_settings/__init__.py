"""Megatron-Bridge's converter drops settings of the Hugging Face config without a word.

Where Megatron has the option we set it. Where it has none we stop the conversion.
"""

from __future__ import annotations

from typing import Any

from ....engine.gate import never_raises, should_fix
from ....fix import Damage, Fix, Function, Releases, When
from .._converting import MODEL_BRIDGE, correcting, list_targets, refuse
from .rules import RULES, Ignored

ID = "bridge-ignored-settings"


def wrap(original: Function) -> Function:
    return correcting(original, _correct)


def _correct(original: Any, converted: Any) -> None:
    for setting, cure in _find_ignored(original, converted) or ():
        message = f"Megatron-Bridge would ignore {setting} in the model's config."
        if cure is None:
            message += " Its model has no such option."
            if should_fix(ID, f"{message} The fix stops the conversion."):
                raise refuse(ID, message)
        elif should_fix(ID, f"{message} The fix sets {' and '.join(cure)}."):
            for name, value in cure.items():
                setattr(converted, name, value)


@never_raises(ID)
def _find_ignored(original: Any, converted: Any) -> list[Ignored]:
    rules = RULES.get(getattr(original, "model_type", ""), ())
    return [each for rule in rules for each in rule(original, converted)]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The converter ignores a sliding window, RoPE scaling and more of a model's config",
    example="A Qwen3 with a sliding window of 48 tokens is converted to a model with none. It "
    "should have that window.",
    checkpoints="Existing checkpoints still load, but were trained as another model than their "
    "Hugging Face config describes. One that Bridge has saved brings back its own settings.",
    affected={"megatron-bridge": Releases()},
    triggers=[When("megatron_bridge", only_if="the original's config has an ignored setting")],
    check_finds=("layer",),
    targets=list_targets(wrap),
    patch_changes=MODEL_BRIDGE,
)
