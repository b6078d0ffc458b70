"""Observes the weights, buffers and gradients before the optimizer's step, and the updates."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import TYPE_CHECKING, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from . import files, holding, placing
from .files import GRADIENT, UPDATE, WEIGHT, Shard
from .holding import Held, Part
from .placing import Piece, Placement
from .sketching import Values, fold, sketch_all

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

UNSHARDED = "_mcore_fixes_placement"  # the attribute of a model that FSDP has sharded since
MOST_BUFFER_VALUES = 2**16  # of a buffer that is copied, so that its change can be seen


class Row(NamedTuple):
    """What this rank has of one shard."""

    shard: int
    first_rank: int
    values: Values


def find_model(chunk: Module) -> Module:
    """The module that DDP or FSDP was given."""
    sharded = (module for module in chunk.modules() if UNSHARDED in vars(module))
    return next(sharded, chunk.get_submodule("module"))


def copy_buffers(chunk: Module) -> dict[str, Tensor]:
    """The expert bias moves before the optimizer's step, so this is for the first forward pass."""
    return {
        name: buffer.detach().clone()
        for name, buffer in find_model(chunk).named_buffers()
        if buffer.is_floating_point() and buffer.numel() <= MOST_BUFFER_VALUES
    }


class Parameters:
    def __init__(
        self,
        optimizer: MegatronOptimizer,
        chunks: Sequence[Module],
        earlier_buffers: Sequence[dict[str, Tensor]],
        device: torch.device,
    ) -> None:
        self.device = device
        self.shards: list[Shard] = []
        self.unplaced: dict[str, list[str]] = defaultdict(list)
        self.rows: dict[str, list[Row]] = {WEIGHT: [], GRADIENT: [], UPDATE: []}
        # What the update is measured from: the same tensors as now, or for a buffer its copy.
        updated_from: list[Row] = []
        stepped = holding.find_stepped(optimizer)
        for index, chunk in enumerate(chunks):
            for name, tensor, piece in self._list_pieces(chunk):
                held = stepped.get(tensor) or holding.hold_unstepped(tensor)
                before = held.main_weights
                if name in earlier_buffers[index] and held.weights:
                    held = held._replace(main_weights=held.weights)
                    before = held.weights and held.weights._replace(
                        values=earlier_buffers[index][name]
                    )
                for rows, part in zip([*self.rows.values(), updated_from], [*held, before]):
                    rows += _cut(len(self.shards), piece, part)
                self.shards.append(_describe_shard(index, tensor, piece, held))
        self.weights = self._sketch(self.rows[WEIGHT])
        self.gradients = self._sketch(self.rows[GRADIENT])
        self.main_weights = self._sketch(updated_from)

    def _list_pieces(self, chunk: Module) -> Iterator[tuple[str, Tensor, Piece]]:
        model = find_model(chunk)
        placement: Placement = vars(model).get(UNSHARDED) or placing.place(model)
        tensors = {**placing.list_tensors(model), **holding.list_fsdp_parameters(chunk)}
        for name, reason in placement.unplaced.items():
            self.unplaced[reason].append(re.sub(r"^(module\.)+", "", name))
        for name, pieces in placement.pieces.items():
            yield from ((name, tensors[name], piece) for piece in pieces)

    def _sketch(self, rows: list[Row]) -> tuple[Tensor, Tensor]:
        return sketch_all([row.values for row in rows], self.device)

    def finish(self, loss_scale: Tensor | float) -> dict[str, Tensor]:
        """After the optimizer's step."""
        gradients, squares = self.gradients
        updates = self._sketch(self.rows[UPDATE])[0] - self.main_weights[0]
        sketches = {WEIGHT: self.weights[0], GRADIENT: gradients / loss_scale, UPDATE: updates}
        entries = {f"{GRADIENT}.squares": squares / loss_scale**2}
        for quantity, rows in self.rows.items():
            parts = [(row.shard, row.first_rank, row.values.tensor.numel()) for row in rows]
            entries[f"{quantity}.parts"] = torch.tensor(parts, device="cpu").long().view(-1, 3)
            entries[f"{quantity}.sketch"] = fold(sketches[quantity], quantity).float()
        return entries


def _cut(shard: int, piece: Piece, part: Part | None) -> list[Row]:
    """The values of the part that belong to the piece, if there are any."""
    if part is None:
        return []
    values = part.values
    start = max(piece.start, part.start)
    end = min(piece.start + piece.size, part.start + values.numel())
    if end <= start:
        return []
    if end - start < values.numel():
        values = values.reshape(-1)[start - part.start : end - part.start]
    return [Row(shard, part.first_rank, Values(piece.block, values, start - piece.start))]


def _describe_shard(chunk: int, tensor: Tensor, piece: Piece, held: Held) -> Shard:
    role = files.FROZEN if isinstance(tensor, torch.nn.Parameter) else files.BUFFER
    gradient = getattr(tensor, "main_grad", tensor)  # the same dtype on ranks that own none of it
    return Shard(
        name=piece.name,
        role=files.TRAINABLE if tensor.requires_grad else role,
        chunk=chunk,
        whole_shape=piece.whole_shape,
        offset=piece.block.offset,
        shape=piece.block.shape,
        weight_bits=8 * tensor.element_size() if held.weights else 0,
        gradient_bits=8 * (tensor if gradient is None else gradient).element_size(),
        is_in_norm=getattr(tensor, "grad_norm_group", None) is None,
    )
