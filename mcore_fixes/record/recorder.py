"""Which steps of which models to record, and under what numbers."""

from __future__ import annotations

import os
import weakref
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch.nn import Module

from ..engine import settings
from ..engine.log import warn_once
from . import files, holding, numbering, optimizers, sample, sample_files
from .forwards import Forwards
from .step import RecordedStep

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

DEFAULT_STEPS = 2
PERIODIC_STEPS_KEPT = 8

# None for a chunk whose next step is not recorded. One that is missing has its first pass to come.
_forwards: weakref.WeakKeyDictionary[Module, Forwards | None] = weakref.WeakKeyDictionary()
_chunks: weakref.WeakKeyDictionary[object, list[Module]] = weakref.WeakKeyDictionary()
_recorders: weakref.WeakKeyDictionary[object, Recorder] = weakref.WeakKeyDictionary()
_sampled: weakref.WeakSet[Module] = weakref.WeakSet()  # the chunks whose first step was recorded
_model_count = 0


def forwards_of(chunk: Module) -> Forwards | None:
    if chunk not in _forwards:
        with_sample = settings.is_set(settings.RECORD_ACTIVATIONS) and chunk not in _sampled
        _forwards[chunk] = Forwards(chunk, with_sample)
    return _forwards[chunk]


def find_forwards(chunk: object) -> Forwards | None:
    return _forwards.get(chunk) if isinstance(chunk, Module) else None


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
    stepped = holding.find_stepped(optimizer)  # the trainer has built or chained it by itself
    chunks = [chunk for chunk in _forwards if any(p in stepped for p in chunk.parameters())]
    if not chunks:
        raise LookupError("the optimizer has no parameter of a model under Megatron's DDP")
    return chunks


class Recorder:
    """Of one optimizer. Steps count from 1, and a resumed run goes on from its checkpoint's."""

    def __init__(self, model: int, chunks: list[Module]) -> None:
        self.model, self.chunks = model, chunks
        self.folder = Path(os.environ[settings.RECORD].strip()).expanduser().absolute()
        self.named_steps, self.period = settings.read_steps_to_record()
        self.number = 0  # of the step that was begun last
        self.adams_count: int | None = 0  # after that step; None if the trainer numbers the steps
        self.applied_steps = 0  # that were recorded
        self.periodic_files: deque[Path] = deque()
        self.step: RecordedStep | None = None

    @property
    def is_done(self) -> bool:
        if self.period:
            return False
        if self.named_steps:
            return self.number >= max(self.named_steps)
        return self.applied_steps >= DEFAULT_STEPS

    def wants(self, number: int) -> bool:
        """By default we go on past the steps that fp16 skips while it finds its loss scale."""
        if self.period and number % self.period == 0:
            return True
        return number in self.named_steps if self.named_steps or self.period else not self.is_done

    def before_step(self, optimizer: MegatronOptimizer) -> None:
        self.number = self._find_number(optimizer) - 1
        if self.is_done:
            warn_once(
                f"{settings.RECORD_STEPS} names no step after {self.number}, from which this run "
                "resumes, so nothing is recorded. Name the steps as the log numbers them."
            )
        self.number += 1
        if self.wants(self.number):
            forwards = [_forwards.get(chunk) or Forwards(chunk) for chunk in self.chunks]
            _forwards.update(zip(self.chunks, forwards))
            self.step = RecordedStep(optimizer, self.chunks, forwards)

    def _find_number(self, optimizer: MegatronOptimizer) -> int:
        """Adam's count misses skipped steps, so it is used only where a load has changed it."""
        if number := numbering.ask_the_trainer():
            self.adams_count = None
            return number
        count, before = optimizers.count_steps(optimizer), self.adams_count
        self.adams_count = count
        return (self.number if before in (count, None) else count) + 1

    def after_step(self, optimizer: MegatronOptimizer, result: Sequence[Any]) -> None:
        step, self.step = self.step, None
        for chunk in self.chunks:
            if forwards := _forwards.pop(chunk, None):
                forwards.end()
            if not self.wants(self.number + 1):
                _forwards[chunk] = None
        if self.adams_count is not None:
            self.adams_count = optimizers.count_steps(optimizer)
        if step:
            was_applied, norm, *_ = result
            which = self.model, self.number, torch.distributed.get_rank()
            path = self.folder / files.name_of(*which)
            record = step.finish(was_skipped=not was_applied, norm=norm)
            files.write(path, record)
            _sampled.update(self.chunks)
            if samples := [each.sample for each in step.forwards if each.sample]:
                name = sample_files.name_of(*which)
                sample.write(self.folder / name, samples, record.header.attempt)
            self.applied_steps += bool(was_applied)
            if self.period and self.number not in self.named_steps:
                self.periodic_files.append(path)
            if len(self.periodic_files) > PERIODIC_STEPS_KEPT:
                self.periodic_files.popleft().unlink(missing_ok=True)
