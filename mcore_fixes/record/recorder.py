"""Which steps of which models to record, and under what numbers."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch.nn import Module

from ..engine import settings
from ..engine.log import warn_once
from . import files, optimizers
from .forwards import Forwards
from .step import RecordedStep

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

DEFAULT_STEPS = 2

_forwards: weakref.WeakKeyDictionary[Module, Forwards] = weakref.WeakKeyDictionary()
_chunks: weakref.WeakKeyDictionary[object, list[Module]] = weakref.WeakKeyDictionary()
_recorders: weakref.WeakKeyDictionary[object, Recorder] = weakref.WeakKeyDictionary()
_model_count = 0


def forwards_of(chunk: Module) -> Forwards:
    return _forwards.setdefault(chunk, Forwards())


def note_chunks(optimizer: MegatronOptimizer, chunks: Sequence[Module]) -> None:
    _chunks[optimizer] = list(chunks)


def recorder_of(optimizer: MegatronOptimizer) -> Recorder:
    """Models are numbered in the order of their first steps."""
    global _model_count
    if optimizer not in _recorders:
        _recorders[optimizer] = Recorder(_model_count, _find_chunks(optimizer))
        _model_count += 1
    return _recorders[optimizer]


def _find_chunks(optimizer: MegatronOptimizer) -> list[Module]:
    if optimizer in _chunks:
        return _chunks[optimizer]
    owned = optimizers.find_owned(optimizer)  # the trainer has built or chained it by itself
    chunks = [chunk for chunk in _forwards if any(p in owned for p in chunk.parameters())]
    if not chunks:
        raise LookupError("the optimizer has no parameter of a model under Megatron's DDP")
    return chunks


class Recorder:
    """Of one optimizer. Steps count from 1, and a resumed run goes on from its checkpoint's."""

    def __init__(self, model: int, chunks: list[Module]) -> None:
        self.model, self.chunks = model, chunks
        self.folder = Path(os.environ[settings.RECORD].strip()).expanduser().absolute()
        self.named_steps = settings.read_steps_to_record()
        self.number = 0  # of the step that was begun last
        self.adams_count = 0  # after that step
        self.applied_steps = 0  # that were recorded
        self.step: RecordedStep | None = None

    @property
    def is_done(self) -> bool:
        if self.named_steps:
            return self.number >= max(self.named_steps)
        return self.applied_steps >= DEFAULT_STEPS

    def wants(self, number: int) -> bool:
        """By default we go on past the steps that fp16 skips while it finds its loss scale."""
        return number in self.named_steps if self.named_steps else not self.is_done

    def before_step(self, optimizer: MegatronOptimizer) -> None:
        count = optimizers.count_steps(optimizer)
        if count != self.adams_count:  # a checkpoint was loaded
            self.number = count
            if self.is_done:
                warn_once(
                    f"{settings.RECORD_STEPS} names no step after {count}, from which this run "
                    "resumes, so nothing is recorded. Name the steps as the log numbers them."
                )
        self.number += 1
        if self.wants(self.number):
            with torch.no_grad():
                self.step = RecordedStep(
                    optimizer, self.chunks, list(map(forwards_of, self.chunks))
                )

    def after_step(self, optimizer: MegatronOptimizer, result: Sequence[Any]) -> None:
        step, self.step = self.step, None
        if step:
            was_applied, norm, *_ = result
            with torch.no_grad():
                header, sketches = step.finish(was_skipped=not was_applied, norm=norm)
            name = files.name_of(self.model, self.number, torch.distributed.get_rank())
            files.write(self.folder / name, header, sketches)
            self.applied_steps += bool(was_applied)
        self.adams_count = optimizers.count_steps(optimizer)
        for chunk in self.chunks:
            _forwards[chunk] = Forwards(is_wanted=not self.is_done)
