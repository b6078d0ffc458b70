"""Where each parameter lies in the whole model, by the model's own description for checkpoints."""

from __future__ import annotations

import math
import re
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
    start: int  # in the flattened parameter
    whole_shape: list[int]
    block: Block

    @property
    def size(self) -> int:
        return math.prod(self.block.shape)


class Placement(NamedTuple):
    pieces: dict[str, list[Piece]]  # by the name of the parameter or the buffer in the model
    unplaced: dict[str, str]  # the reason, by the name of each other parameter


def list_tensors(model: Module) -> dict[str, Tensor]:
    return {**dict(model.named_buffers()), **dict(model.named_parameters())}


def place(model: Module) -> Placement:
    """FSDP changes what a model describes, so it has to be asked before it is sharded."""
    pieces: dict[str, list[Piece]] = {}
    reason = "the model's sharded_state_dict does not give their place as a plain slice"
    names = {id(tensor): name for name, tensor in list_tensors(model).items()}
    if any(getattr(each, "is_gtp_weight_remat", False) for each in model.parameters()):
        reason = "under GTP weight sharding it would take a collective to find their place"
    else:
        try:
            for entry in _describe(model, prefix=""):
                is_tensor = isinstance(entry, (ShardedTensor, ShardedTensorFactory))
                name = names.get(id(entry.data)) if is_tensor else None
                if name and name not in pieces and (found := _find_pieces(entry)):
                    pieces[name] = found
        except Exception as error:
            reason = f"the model's sharded_state_dict raised {describe(error)}"
    return Placement(pieces, {n: reason for n, _ in model.named_parameters() if n not in pieces})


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
        return [_piece(entry, start=0)]
    # A factory splits what it is given. On the meta device that costs no memory.
    stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    parts = list(nested_values([entry.build_fn(entry.key, stand_in, entry.replica_id, None)]))
    if not all(_is_slice_of(stand_in, part.data) for part in parts):
        return []
    # An adapter that serves all of a rank's experts is saved once for each. We take the first.
    by_start: dict[int, Any] = {}
    for part in parts:
        by_start.setdefault(part.data.storage_offset(), part)
    return [_piece(part, start) for start, part in by_start.items()]


def _is_slice_of(whole: Tensor, part: Tensor) -> bool:
    return (part is whole or part._base is whole) and part.is_contiguous()


def _piece(shard: Any, start: int) -> Piece:
    """A checkpoint stacks layers and experts along leading axes. We give each a name instead."""
    name, stacked = shard.key, shard.prepend_axis_num
    for index in shard.global_offset[:stacked]:
        name, count = UNNUMBERED_AXIS.subn(rf"\1.{index}.", name, count=1)
        if not count:
            name += f"[{index}]"
    name = name.replace("experts.experts.", "experts.")
    offset, shape = list(shard.global_offset[stacked:]), list(shard.local_shape)
    block = Block(name_in_any_spec(name), offset or [0], shape or [1])
    return Piece(name, start, list(shard.global_shape[stacked:]) or [1], block)
