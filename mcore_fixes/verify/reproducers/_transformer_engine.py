"""Transformer Engine, for the reproducers that use it if it is there."""

from __future__ import annotations

from typing import TypeVar

import torch

from ... import projects
from ...standins import transformer_engine as te_on_cpu

Model = TypeVar("Model", bound=torch.nn.Module)


def is_here() -> bool:
    return projects.folder("transformer-engine") is not None


def unchecked(what: str) -> str | None:
    """A reproducer's `NOTE`, if Transformer Engine is installed and we had to hide it."""
    if te_on_cpu.unusable is None:
        return None
    return f"{te_on_cpu.unusable} So its {what} were not checked."


def with_torch_norms(model: Model) -> Model:
    """Where Transformer Engine or apex is installed, even the local spec gets their CUDA norms."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if name.endswith("layernorm") and hasattr(child, "weight"):
                setattr(parent, name, torch.nn.LayerNorm(child.weight.shape))
    return model
