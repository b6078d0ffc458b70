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
        angles = freqs[_find_positions(len(t), cu_seqlens, cp_size, cp_rank), 0]
    x, rest = t[..., : angles.size(-1)].float(), t[..., angles.size(-1) :]
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([(x * angles.cos() + turned * angles.sin()).to(t.dtype), rest], -1)


def _find_positions(tokens: int, cu_seqlens: Tensor, cp_size: int, cp_rank: int) -> Tensor:
    """Within each token's document, with no read on the host. Trailing padding gets position 0."""
    bounds = cu_seqlens // cp_size
    token = torch.arange(tokens, device=cu_seqlens.device)[:, None]
    within, lengths = token - bounds[:-1], bounds.diff()
    chunks_skipped = torch.where(2 * within < lengths, cp_rank, 2 * cp_size - 2 - cp_rank)
    positions = within + chunks_skipped * (lengths // 2)
    return (positions * ((within >= 0) & (within < lengths))).sum(1)
