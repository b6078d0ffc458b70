"""The schedule's scale for the router's losses, which can miss CP or the microbatches."""

from __future__ import annotations

import threading
from contextlib import contextmanager
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Iterator

from ....engine.gate import is_watching, never_raises, should_fix
from ....fix import Function
from ..._step import Step
from .._router import measure_missing_factor, probing
from . import token_count
from .causes import CORE, ID, MISSES_CP, MISSES_TOKENS, describe_cure, explain

if TYPE_CHECKING:
    from torch import Tensor


class _CurrentStep(threading.local):
    factor = 1  # for the scale that the step is about to set


_current = _CurrentStep()
_probed: dict[object, bool] = {}


@contextmanager
def correcting(step: Step) -> Iterator[None]:
    outer_factor, _current.factor = _current.factor, 1  # a loss function may run a teacher's step
    factor = _find_factor(step) if is_watching(ID) else None
    if factor and step.config.calculate_per_token_loss:
        token_count.start_step(step, missing_microbatches=factor)
    elif factor and factor > 1 and should_fix(ID, describe_cure("auxiliary and z loss", factor)):
        _current.factor = factor
    try:
        yield
    finally:
        _current.factor = outer_factor


def wrap_set_loss_scale(original: Function) -> Function:
    def set_loss_scale(scale: Tensor, *args: Any, **kwargs: Any) -> Any:
        if probing.is_running:
            probing.seen = float(scale)
            return None
        if _current.factor != 1:
            scale = scale * _current.factor
        return original(scale, *args, **kwargs)

    return set_loss_scale


@never_raises(ID)
def _find_factor(step: Step) -> int | None:
    """The factor that the scale lacks, or None if the release or the model cannot have the bug."""
    import torch

    from megatron.core import parallel_state

    config = step.config
    if not getattr(config, "num_moe_experts", None) or not torch.is_grad_enabled():
        return None
    if not (config.moe_aux_loss_coeff or config.moe_z_loss_coeff):
        return None
    is_per_token = config.calculate_per_token_loss
    if not (MISSES_TOKENS if is_per_token else MISSES_CP).include_installed(CORE):
        return None

    num_microbatches: int = step.arguments.get("num_microbatches")
    cp_size = (
        step.arguments.get("cp_group_size") or parallel_state.get_context_parallel_world_size()
    )
    known_factor: int = num_microbatches if is_per_token else cp_size
    if known_factor <= 1:
        return 1
    case = step.function, is_per_token, known_factor
    if case not in _probed:
        right = 1 if is_per_token else cp_size / num_microbatches
        loss = torch.zeros((), device="cpu")
        measured = measure_missing_factor(right, lambda: step.probe((loss, None)))
        possible = {"scale": Fraction(known_factor)}
        _probed[case] = bool(explain(measured, possible, "auxiliary and z loss"))
    return known_factor if _probed[case] else 1
