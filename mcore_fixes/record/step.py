"""One recorded step of one model: from the observers' entries to a record."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from megatron.core import parallel_state

from .. import projects
from ..engine.attempts import name_attempt
from ..version import __version__
from . import blocks, context, optimizers
from .files import Header, Record
from .forwards import Forwards
from .parameters import Parameters

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

    from .files import Array

NOT_SEEN = "the model has no layers like Megatron's, or they are compiled or not called as modules"


class RecordedStep:
    """It begins before the optimizer's step."""

    def __init__(
        self, optimizer: MegatronOptimizer, chunks: Sequence[Module], forwards: Sequence[Forwards]
    ) -> None:
        self.optimizer, self.chunks, self.forwards = optimizer, chunks, forwards
        self.lr = optimizers.read_learning_rate(optimizer)
        self.loss_scale = optimizers.read_loss_scale(optimizer)
        device = next(chunks[0].parameters()).device
        self.parameters = Parameters(optimizer, chunks, [f.buffers for f in forwards], device)

    def finish(self, was_skipped: bool, norm: float | Tensor | None) -> Record:
        entries = self.parameters.finish(1.0 if self.loss_scale is None else self.loss_scale)
        entries.update(blocks.make_entries([each.sums for each in self.forwards]))
        for each in self.forwards:
            entries.update({name: t + entries.get(name, 0) for name, t in each.entries.items()})
        if isinstance(norm, Tensor):
            entries["norm"] = norm.double().reshape(1)
        arrays = copy_to_host(entries)
        norm = arrays.pop("norm", [norm])[0]
        header = self._make_header(was_skipped, None if norm is None else float(norm))
        return Record(header, tuple(self.parameters.shards), arrays)

    def _make_header(self, was_skipped: bool, norm: float | None) -> Header:
        chunks, forwards = self.chunks, self.forwards
        config: Any = chunks[0].config
        has_groups = parallel_state.model_parallel_is_initialized()
        attempt, started = name_attempt(os.getpid())
        has_layers = all(len(each.sums.order) > 1 for each in forwards)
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
            norm=norm,
            lr=self.lr,
            micro_batch_size=max(each.micro_batch_size or 0 for each in forwards) or None,
            unplaced=dict(self.parameters.unplaced),
            job=context.name_job(),
            attempt=attempt,
            started=started,
            blocks=[(*b, i) for i, each in enumerate(forwards) for b in each.sums.list_blocks()],
            why_no_blocks=forwards[0].why_no_blocks or ("" if has_layers else NOT_SEEN),
        )


def copy_to_host(entries: dict[str, Tensor]) -> dict[str, Array]:
    """In one copy, since each would make the host wait for the GPU."""
    on_gpu = {name: each for name, each in entries.items() if each.device != torch.device("cpu")}
    as_bytes = [each.contiguous().view(-1).view(torch.uint8) for each in on_gpu.values()]
    parts = torch.cat(as_bytes).cpu().split([len(each) for each in as_bytes]) if on_gpu else ()
    copied = {
        name: part.clone().view(each.dtype).view(each.shape)
        for (name, each), part in zip(on_gpu.items(), parts)
    }
    return {name: each.numpy() for name, each in {**entries, **copied}.items()}
