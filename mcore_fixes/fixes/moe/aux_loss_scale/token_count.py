"""Up to 0.11, with per-token loss: whether the gradients will be divided by the tokens at all.

They are only if the loss function returns its count of tokens. If it returns two values, the
router's losses are right as they are. Only the last stage calls the loss function, so it tells the
other stages through their store. It has done so before any of them starts a backward pass.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ....engine.gate import never_raises
from ..._backends import pipeline_store
from ..._step import LossOutput, ScheduleCall
from .causes import CORE, ID, MISSES_TOKENS

KEY = f"mcore-fixes/{ID}/loss-function-counts-tokens"


@dataclass
class _Knowledge:
    """Of the process's pipeline. The backward pass runs outside the step, in another thread."""

    missing_microbatches: int = 1  # the factor that the schedule's scale lacks
    is_last_stage: bool = False
    counts_tokens: bool | None = None


_known = _Knowledge()


def start_step(step: ScheduleCall, missing_microbatches: int) -> None:
    _known.missing_microbatches = missing_microbatches
    if step.arguments.get("is_first_microbatch") and not _known.is_last_stage:
        _known.counts_tokens = None  # the trainer may have changed its loss function


def note_loss_output(step: ScheduleCall, outputs: Any) -> Any:
    if step.config.calculate_per_token_loss and MISSES_TOKENS.include_installed(CORE):
        _tell_the_other_stages(step, outputs)
    return outputs


@never_raises(ID)
def _tell_the_other_stages(step: ScheduleCall, outputs: Any) -> None:
    if not outputs[0].requires_grad:
        return
    counts_tokens = len(outputs) == len(LossOutput._fields)
    if counts_tokens != _known.counts_tokens or step.arguments.get("is_first_microbatch"):
        store = pipeline_store()
        # Unlike `set`, `add` returns only once the store has the value.
        store.add(KEY, int(counts_tokens) - store.add(KEY, 0))
    _known.is_last_stage, _known.counts_tokens = True, counts_tokens


@never_raises(ID)
def find_missing_microbatches() -> int | None:
    """The factor that the schedule's scale lacks, or None if no token is counted."""
    if _known.counts_tokens is None:
        _known.counts_tokens = bool(pipeline_store().add(KEY, 0))
    return _known.missing_microbatches if _known.counts_tokens else None
