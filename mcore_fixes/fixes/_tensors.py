"""Looking at a tensor's layout, and keeping tensors alive."""

from __future__ import annotations

import weakref
from typing import Sequence


def is_noncontiguous(value: object) -> bool:
    """Whether `value` is a dense tensor whose elements do not lie in order in memory."""
    import torch

    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not value.is_contiguous()


def keep_alive(tensors: Sequence[object], handle: object) -> None:
    """Nothing else refers to our copies while an asynchronous operation uses them."""
    weakref.finalize(handle, list(tensors).clear)
