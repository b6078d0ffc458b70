"""Noticing a trainer's own copy of MTP's loss, as mcore-bridge and verl have.

Each copy hands its loss to `MTPLossAutoScaler`. We cannot tell from that loss what it was divided
by, so the fix only warns.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....engine.gate import never_raises, warn_left_alone
from ....fix import Function
from ..._calls import Arguments
from .probes import ID

if TYPE_CHECKING:
    from torch import Tensor

OWN_COPY = (
    "The trainer computes MTP's loss in code of its own, which the fix does not reach. If that "
    "code divides by each CP rank's own count of targets, as Megatron, mcore-bridge and verl do, "
    "then MTP's targets get unequal weights. All-reduce that count over CP, or train MTP at CP=1."
)
_open_calls: list[str] = []  # of Megatron's own function, which are under way


def wrap_scaler(original: Function) -> Function:
    def forward(ctx: object, output: Tensor, mtp_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _open_calls and _trains_at_cp(mtp_loss):
            warn_left_alone(ID, OWN_COPY)
        return original(ctx, output, mtp_loss, *args, **kwargs)

    return forward


@never_raises(ID)
def _trains_at_cp(mtp_loss: Tensor) -> bool:
    from megatron.core import parallel_state

    return mtp_loss.requires_grad and parallel_state.get_context_parallel_world_size() > 1


def call_megatrons(function: Function, arguments: Arguments) -> Any:
    _open_calls.append(ID)
    try:
        return arguments.pass_to(function)
    finally:
        _open_calls.pop()
