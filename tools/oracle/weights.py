"""Starting weights that are the same in every layout."""

from __future__ import annotations

import zlib
from typing import Iterator, NamedTuple

import torch
from torch import Tensor

from mcore_fixes.record.files import name_in_any_spec
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import get_attr_wrapped_model


class Piece(NamedTuple):
    """`tensor.flatten()[local]` is `whole.flatten()[in_whole]`, for the whole tensor `key`."""

    key: str
    size: int  # of the whole
    tensor: Tensor
    local: Tensor
    in_whole: Tensor


def bare(model: torch.nn.Module) -> GPTModel:
    return get_attr_wrapped_model(model, "decoder", return_model_obj=True)


def metadata() -> dict[str, object]:
    return {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}


def pieces_of(model: GPTModel) -> Iterator[Piece]:
    """By the model's own description for checkpoints."""
    tensors = {
        each.data_ptr(): each
        for each in model.state_dict(keep_vars=True).values()
        if torch.is_tensor(each)
    }
    for entry in model.sharded_state_dict(metadata=metadata()).values():
        if isinstance(entry, (ShardedTensor, ShardedTensorFactory)):
            tensor = tensors[entry.data.data_ptr()]
            numbered = torch.arange(tensor.numel()).view(entry.data.shape)
            if isinstance(entry, ShardedTensor):
                yield _piece(entry, tensor, numbered)
            else:  # as for SwiGLU, whose halves lie apart
                parts = entry.build_fn(entry.key, numbered, entry.replica_id, None)
                yield from (_piece(part, tensor, part.data) for part in nested_values(parts))


def _piece(shard: ShardedTensor, tensor: Tensor, numbered: Tensor) -> Piece:
    whole = torch.arange(torch.Size(shard.global_shape).numel()).view(shard.global_shape)
    sizes = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    own = whole[tuple(slice(start, start + n) for start, n in zip(shard.global_offset, sizes))]
    key = name_in_any_spec(shard.key)
    return Piece(key, whole.numel(), tensor, numbered.flatten(), own.flatten())


def seed(model: GPTModel, number: int) -> None:
    for piece in pieces_of(model):
        generator = torch.Generator().manual_seed(zlib.crc32(piece.key.encode()) + number)
        whole = 0.3 * torch.randn(piece.size, generator=generator) + ("norm" in piece.key)
        piece.tensor.data.view(-1)[piece.local] = whole[piece.in_whole].to(piece.tensor)
