"""Where each parameter lies in the whole model, by the model's own description for checkpoints."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.utils import sharded_state_dict_default

from ..engine.log import describe
from .files import name_in_any_spec
from .sketching import Block

UNNUMBERED_AXIS = re.compile(r"(?<![^.])(layers|experts\.experts)\.(?!\d)")


class Piece(NamedTuple):
    """A parameter is one piece, or several if its parts lie apart, as SwiGLU's halves do."""

    name: str
    tensor: Tensor
    start: int  # in the flattened tensor
    whole_shape: list[int]
    block: Block

    @property
    def size(self) -> int:
        return math.prod(self.block.shape)


class Placement(NamedTuple):
    pieces: list[Piece]
    unplaced: dict[str, list[str]]  # the names of the other parameters, by the reason


def place(chunk: Module) -> Placement:
    pieces: dict[int, list[Piece]] = {}  # by the tensor's id
    reason = "the model's sharded_state_dict does not give their place as a plain slice"
    buffers = Module.buffers(chunk)  # DDP's own `buffers` are those of the gradients
    tensors = {id(tensor) for tensor in (*chunk.parameters(), *buffers)}
    if "FullySharded" in type(chunk).__name__:
        reason = "FSDP is not supported"
    else:
        try:
            for entry in _describe(chunk.get_submodule("module"), prefix=""):
                is_tensor = isinstance(entry, (ShardedTensor, ShardedTensorFactory))
                if is_tensor and id(entry.data) in tensors and not pieces.get(id(entry.data)):
                    pieces[id(entry.data)] = _find_pieces(entry)
        except Exception as error:
            reason = f"the model's sharded_state_dict raised {describe(error)}"
    unplaced = defaultdict(list)
    for name, parameter in chunk.named_parameters():
        if not pieces.get(id(parameter)):
            unplaced[reason].append(re.sub(r"^(module\.)+", "", name))
    return Placement([piece for each in pieces.values() for piece in each], dict(unplaced))


def _describe(module: Module, prefix: str) -> Iterator[Any]:
    """Megatron would take all that is inside a plain container for replicated."""
    is_container = next(module.parameters(recurse=False), None) is None
    if is_container and not hasattr(module, "sharded_state_dict"):
        for name, child in module.named_children():
            yield from _describe(child, f"{prefix}{name}.")
    else:
        yield from nested_values(sharded_state_dict_default(module, prefix, metadata=_metadata()))


def _metadata() -> dict[str, object]:
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        return {}
    return {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}


def _find_pieces(entry: Any) -> list[Piece]:
    tensor = entry.data
    if not (tensor.is_floating_point() and tensor.is_contiguous()):
        return []
    if isinstance(entry, ShardedTensor):
        return [_piece(entry, tensor, start=0)]
    # A factory splits what it is given. On the meta device that costs no memory.
    stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    parts = list(nested_values([entry.build_fn(entry.key, stand_in, entry.replica_id, None)]))
    if all(_is_slice_of(stand_in, part.data) for part in parts):
        return [_piece(part, tensor, part.data.storage_offset()) for part in parts]
    return []


def _is_slice_of(whole: Tensor, part: Tensor) -> bool:
    return (part is whole or part._base is whole) and part.is_contiguous()


def _piece(shard: Any, tensor: Tensor, start: int) -> Piece:
    """A checkpoint stacks layers and experts along leading axes. We give each a name instead."""
    name, stacked = shard.key, shard.prepend_axis_num
    for index in shard.global_offset[:stacked]:
        name, count = UNNUMBERED_AXIS.subn(rf"\1.{index}.", name, count=1)
        if not count:
            name += f"[{index}]"
    name = name.replace("experts.experts.", "experts.")
    offset, shape = list(shard.global_offset[stacked:]), list(shard.local_shape)
    block = Block(name_in_any_spec(name), offset or [0], shape or [1])
    return Piece(name, tensor, start, list(shard.global_shape[stacked:]) or [1], block)
