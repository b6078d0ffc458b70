"""Where Megatron-Bridge turns a Hugging Face config into Megatron's."""

from __future__ import annotations

from typing import Any, Callable

from ...engine import settings
from ...fix import Function, Target

AUTO_BRIDGE = "megatron.bridge.models.conversion.auto_bridge:AutoBridge"
MODEL_BRIDGE = "megatron.bridge.models.conversion.model_bridge"


def correcting(original: Function, correct: Callable[[Any, Any], None]) -> Function:
    """`correct` gets the config of the original's text model, and Bridge's provider or config."""

    def convert(self: Any, *args: Any, **kwargs: Any) -> Any:
        converted = original(self, *args, **kwargs)
        source = getattr(self, "hf_pretrained", None)
        config = getattr(source, "config", source)
        correct(getattr(config, "text_config", None) or config, converted)
        return converted

    return convert


def list_targets(wrap: Callable[[Function], Function]) -> list[Target]:
    return [
        Target(wrap, f"{AUTO_BRIDGE}.to_megatron_provider(self)"),
        Target(wrap, f"{AUTO_BRIDGE}.get_model_config(self)", optional=True),
    ]


def refuse(fix_id: str, message: str) -> ValueError:
    return ValueError(
        f"mcore-fixes: {message} Train this model without Megatron-Bridge. To accept a model that "
        f"differs from the original, add {fix_id} to {settings.DISABLE}."
    )
