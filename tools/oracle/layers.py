"""Plain torch for apex's norm, without which the local spec refuses sequence parallelism."""

from __future__ import annotations

import torch

from megatron.core.transformer import TransformerConfig


def norm(
    cls: type, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **unused: object
) -> torch.nn.Module:
    kind = torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm
    layer = kind(hidden_size, eps)
    for parameter in layer.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return layer
