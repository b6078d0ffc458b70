"""Converting the config of a small Hugging Face model."""

from __future__ import annotations

import importlib
from typing import Any

import transformers

from megatron.bridge import AutoBridge

for family in ("qwen", "deepseek"):
    importlib.import_module(f"megatron.bridge.models.{family}")  # which registers its bridges


def convert(model_type: str, architecture: str, **fields: object) -> Any:
    config = transformers.AutoConfig.for_model(model_type, architectures=[architecture], **fields)
    return AutoBridge.from_hf_config(config).to_megatron_provider(load_weights=False)
