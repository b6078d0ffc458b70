"""One recorded step of one model: sketches from before the optimizer's step, and from after it."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from megatron.core import parallel_state

from .. import projects
from ..version import __version__
from . import context, files, optimizers, placing
from .files import Header, Shard
from .forwards import Forwards, add_up
from .optimizers import Owned
from .placing import Piece
from .sketching import Sketch, fold, sketch

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer


class Before(NamedTuple):
    """What we keep of a piece while the optimizer steps. A sketch of nothing is all zeros."""

    chunk: int
    piece: Piece
    owned: Owned
    weights: Sketch
    gradient: Sketch
    main_weights: Sketch


class RecordedStep:
    def __init__(
        self, optimizer: MegatronOptimizer, chunks: Sequence[Module], forwards: Sequence[Forwards]
    ) -> None:
        self.optimizer, self.chunks, self.forwards = optimizer, chunks, forwards
        self.lr = optimizers.read_learning_rate(optimizer)
        self.loss_scale = optimizers.read_loss_scale(optimizer)
        self.unplaced: dict[str, list[str]] = {}
        self.before: list[Before] = []
        placements = [placing.place(chunk) for chunk in chunks]
        has_pieces = any(placement.pieces for placement in placements)
        owned = optimizers.find_owned(optimizer) if has_pieces else {}
        nothing = Owned(0, 0, None, torch.distributed.get_rank())
        for index, (pieces, unplaced) in enumerate(placements):
            self.before += [_sketch_before(index, p, owned.get(p.tensor, nothing)) for p in pieces]
            for reason, names in unplaced.items():
                self.unplaced.setdefault(reason, []).extend(names)

    def finish(self, was_skipped: bool, norm: float | Tensor | None) -> tuple[Header, bytes]:
        shards, sketches = [], []
        loss_scale = self.loss_scale or 1.0
        for before in self.before:
            main_weights = _sketch_owned(before.piece, before.owned, before.owned.main_weights)
            update = main_weights.buckets - before.main_weights.buckets
            parts = [
                fold(before.weights.buckets, files.WEIGHT_BUCKETS),
                before.gradient.buckets / loss_scale,
                fold(update, files.UPDATE_BUCKETS).to(before.piece.tensor.device),  # if offloaded
            ]
            values = torch.cat(parts).float().tolist()
            sketches.append(struct.pack(f"<{len(values)}f", *values))
            shards.append(_describe_shard(before, loss_scale))
        return self._make_header(shards, was_skipped, norm), b"".join(sketches)

    def _make_header(
        self, shards: list[Shard], was_skipped: bool, norm: float | Tensor | None
    ) -> Header:
        chunks, forwards = self.chunks, self.forwards
        config: Any = chunks[0].config
        names = {before.piece.tensor: before.piece.name for before in self.before}
        routing = {w: counts for each in forwards for w, counts in each.routing.items()}
        has_groups = parallel_state.model_parallel_is_initialized()
        return Header(
            world_size=torch.distributed.get_world_size(),
            versions={"mcore-fixes": __version__, **projects.installed()},
            layout=context.read_layout(config),
            pipeline_rank=parallel_state.get_pipeline_model_parallel_rank() if has_groups else 0,
            settings=context.read_settings(chunks, self.optimizer),
            fixes_off=context.find_fixes_off(),
            precision=context.read_precision(chunks, forwards[0].autocast),
            dropout=context.read_dropout(chunks),
            rng=context.digest_rng(),
            was_skipped=was_skipped,
            has_loss_scale=self.loss_scale is not None,
            norm=None if norm is None else float(norm),
            lr=self.lr,
            loss=add_up(each.loss for each in forwards),
            batch={
                name: add_up(each.hashes.get(name) for each in forwards)
                for name in ("tokens", "labels")
            },
            micro_batch_size=max(each.micro_batch_size or 0 for each in forwards) or None,
            routing={names[w]: counts.tolist() for w, counts in routing.items() if w in names},
            unplaced=self.unplaced,
            shards=shards,
        )


def _sketch_before(chunk: int, piece: Piece, owned: Owned) -> Before:
    gradient = _get_gradient(piece.tensor)
    own_gradient = None if gradient is None else gradient.reshape(-1)[owned.start : owned.end]
    all_of_it = Owned(0, piece.tensor.numel(), None, owned.first_rank)
    return Before(
        chunk,
        piece,
        owned,
        weights=_sketch_owned(piece, all_of_it, piece.tensor if _is_plain(piece.tensor) else None),
        gradient=_sketch_owned(piece, owned, own_gradient),
        main_weights=_sketch_owned(piece, owned, owned.main_weights),
    )


def _get_gradient(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "main_grad", tensor.grad) if tensor.requires_grad else None


def _is_plain(tensor: Tensor) -> bool:
    """Quantized weights are a subclass, which we could read only by copying all of it."""
    return type(tensor) in (Tensor, torch.nn.Parameter)


def _overlap(piece: Piece, owned: Owned) -> range:
    return range(max(piece.start, owned.start), min(piece.start + piece.size, owned.end))


def _sketch_owned(piece: Piece, owned: Owned, values: Tensor | None) -> Sketch:
    """`values` are those of the owned range, of which the piece may be only a part."""
    both = _overlap(piece, owned)
    if values is None or not both:
        return sketch(piece.block, torch.empty(0, device=piece.tensor.device))
    flat = values.detach().reshape(-1)[both.start - owned.start : both.stop - owned.start]
    return sketch(piece.block, flat, start=both.start - piece.start)


def _describe_shard(before: Before, loss_scale: float) -> Shard:
    piece, tensor = before.piece, before.piece.tensor
    role = files.FROZEN if isinstance(tensor, torch.nn.Parameter) else files.BUFFER
    gradient = _get_gradient(tensor)
    return Shard(
        name=piece.name,
        role=files.TRAINABLE if tensor.requires_grad else role,
        chunk=before.chunk,
        whole_shape=piece.whole_shape,
        offset=piece.block.offset,
        shape=piece.block.shape,
        weight_bits=8 * tensor.element_size() if _is_plain(tensor) else 0,
        gradient_bits=32 if gradient is None else 8 * gradient.element_size(),
        first_rank=before.owned.first_rank,
        owned=len(_overlap(piece, before.owned)),
        gradient_squares=float(before.gradient.squares) / loss_scale**2,
        has_update=before.owned.main_weights is not None,
        is_in_norm=getattr(tensor, "grad_norm_group", None) is None,
    )
