"""Transformer Engine's fused rotary embedding, as plain rotations.

Like the kernel, it reads each packed document's angles from the start of the table.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def fused_rope_forward(t: Tensor, freqs: Tensor, *others: Any) -> Tensor:
    """Only some releases pass `start_positions` first."""
    *_, interleaved, cu_seqlens, cp_size, cp_rank = others
    return rotate(t, freqs, cu_seqlens, cp_size, cp_rank, interleaved)


def fused_rope_backward(grad_output: Tensor, freqs: Tensor, *others: Any) -> Tensor:
    return fused_rope_forward(grad_output, -freqs, *others)


def rotate(
    t: Tensor,
    freqs: Tensor,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
    interleaved: bool = False,
) -> Tensor:
    """`t` is [s, b, h, d], or with `cu_seqlens` [t, h, d]. `freqs` is [s, 1, 1, d or less]."""
    if cu_seqlens is None:
        angles = freqs[: len(t)]
    else:
        documents = [freqs[:length, 0].chunk(2 * cp_size) for length in cu_seqlens.diff().tolist()]
        if cp_size > 1:
            documents = [(chunks[cp_rank], chunks[-1 - cp_rank]) for chunks in documents]
        angles = torch.cat([chunk for chunks in documents for chunk in chunks])
    x, rest = t[..., : angles.size(-1)].float(), t[..., angles.size(-1) :]
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([(x * angles.cos() + turned * angles.sin()).to(t.dtype), rest], -1)
