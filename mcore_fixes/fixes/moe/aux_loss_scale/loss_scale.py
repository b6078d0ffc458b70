"""The schedule's scale for the router's losses, which can miss CP or the microbatches."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from ....engine.gate import never_raises, should_fix
from ....fix import Function
from ..._calls import during
from ..._probing import probe
from ..._step import Correction, ScheduleCall
from .._router import to_factor
from . import token_count
from .causes import CORE, ID, MISSES_CP, MISSES_TOKENS, describe_cure, explain

if TYPE_CHECKING:
    from torch import Tensor


# For the scale that the step is about to set: its factor, or in a probe a list to note it in.
_factor: ContextVar[int | list[float]] = ContextVar(ID, default=1)


def is_concerned(config: Any) -> bool:
    return bool(config.num_moe_experts and (config.moe_aux_loss_coeff or config.moe_z_loss_coeff))


def correcting(step: ScheduleCall) -> AbstractContextManager[None]:
    """Also sets a factor of 1, since a loss function may run a teacher's step inside its own."""
    factor = _find_factor(step)
    if factor and step.config.calculate_per_token_loss:
        token_count.start_step(step, missing_microbatches=factor)
    elif factor and factor > 1 and should_fix(ID, describe_cure("auxiliary and z loss", factor)):
        return during(_factor, factor)
    return during(_factor, 1)


def wrap_set_loss_scale(original: Function) -> Function:
    def set_loss_scale(scale: Tensor, *args: Any, **kwargs: Any) -> Any:
        factor = _factor.get()
        if isinstance(factor, list):
            return factor.append(float(scale))
        return original(scale if factor == 1 else scale * factor, *args, **kwargs)

    return set_loss_scale


@never_raises(ID)
def _find_factor(step: ScheduleCall) -> int | None:
    """The factor that the scale lacks, or None if the release cannot have the bug."""
    import torch

    from megatron.core import parallel_state

    is_per_token = step.config.calculate_per_token_loss
    releases = MISSES_TOKENS if is_per_token else MISSES_CP
    if not torch.is_grad_enabled() or not releases.include_installed(CORE):
        return None
    num_microbatches: int = step.arguments.get("num_microbatches")
    cp_size = (
        step.arguments.get("cp_group_size") or parallel_state.get_context_parallel_world_size()
    )
    known: int = num_microbatches if is_per_token else cp_size
    right = 1 if is_per_token else cp_size / num_microbatches
    is_lacking = known > 1 and _lacks(step.function, is_per_token, known, right=right, step=step)
    return known if is_lacking else 1


@probe(ID)
def _lacks(
    function: Function, is_per_token: bool, factor: int, right: float, step: ScheduleCall
) -> bool:
    import torch

    scales = [0.0]
    with during(_factor, scales):
        step.run_on((torch.zeros((), device="cpu"), None))
    measured = to_factor(right, scales[-1])
    return bool(explain(measured, {"scale": Fraction(factor)}, "auxiliary and z loss"))


CORRECTION = Correction(ID, MISSES_CP, is_concerned, token_count.note_loss_output, correcting)
