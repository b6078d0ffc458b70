"""The number that the trainer's log will give the step that is running."""

from __future__ import annotations

import operator
import sys
from contextlib import suppress
from types import FrameType

# By the module of a function that is running: its variable, and in that the steps taken so far.
TRAINERS = {
    "megatron.training.training": ("args", "curr_iteration"),
    "megatron.bridge.training.train": ("global_state", "train_state.step"),
    "nemo.lightning.pytorch.strategies.megatron_strategy": ("self", "trainer.global_step"),
    "swift.megatron.trainers.base": ("self", "state.iteration"),
}


def ask_the_trainer() -> int | None:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") in TRAINERS:
            variable, path = TRAINERS[frame.f_globals["__name__"]]
            with suppress(KeyError, AttributeError, TypeError):
                return int(operator.attrgetter(path)(frame.f_locals[variable])) + 1
        frame = frame.f_back
    return None
