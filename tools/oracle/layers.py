"""Plain torch for the two layers that Megatron leaves to apex or Transformer Engine.

Its own norm refuses sequence parallelism, and its own attention context parallelism and MLA.
"""

from __future__ import annotations

import torch
from torch import Tensor

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig


def norm(
    cls: type, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **unused: object
) -> torch.nn.Module:
    kind = torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm
    layer = kind(hidden_size, eps)
    for parameter in layer.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return layer


def positions_of(rank: int, ranks: int, length: int) -> Tensor:
    """A context-parallel rank has one chunk from each end of the sequence."""
    chunks = torch.arange(length, device=torch.cuda.current_device()).view(2 * ranks, -1)
    return chunks[[rank, 2 * ranks - 1 - rank]].flatten()


class Attention(torch.nn.Module):
    """Causal attention of this rank's queries over the keys and values of all CP ranks."""

    def __init__(self, *args: object, softmax_scale: float | None = None, **kwargs: object) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        group = parallel_state.get_context_parallel_group()
        key, value = (
            tensor_parallel.gather_from_sequence_parallel_region(each.contiguous(), group=group)
            for each in (key, value)
        )
        positions = [positions_of(rank, group.size(), len(key)) for rank in range(group.size())]
        is_future = positions[group.rank()].unsqueeze(1) < torch.cat(positions)
        key, value = (
            each.repeat_interleave(query.size(2) // key.size(2), 2) for each in (key, value)
        )
        scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * (self.scale or query.size(3) ** -0.5)
        weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
        return torch.einsum("bhqk,kbhd->qbhd", weights, value).flatten(2).contiguous()
