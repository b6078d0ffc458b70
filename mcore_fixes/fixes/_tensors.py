"""Looking at a tensor's layout."""

from __future__ import annotations

from typing import Any


def needs_copy(value: Any) -> bool:
    """Whether `value` is a dense tensor whose elements do not lie in order in memory."""
    import torch

    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and not value.is_contiguous()
