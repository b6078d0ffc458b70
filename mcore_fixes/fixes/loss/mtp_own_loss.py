"""verl and ms-swift compute MTP's loss themselves, and divide by each CP rank's own count.

They hand that loss to Megatron's `MTPLossAutoScaler`, where its graph shows the mask and the
divisor. We compare those over the CP group, and correct the gradient on the device. A copy that is
right already keeps its bits.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix, warn_skipped
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .. import _summing
from .._factors import Scalar, read_factors
from .._upstream import MEGATRON_LM, MTP

if TYPE_CHECKING:
    from torch import Tensor

ID = "mtp-own-loss"
MESSAGE = (
    "The trainer computes MTP's loss in code of its own. Wherever that divides by each CP rank's "
    "own count of targets, the fix uses the count of the whole CP group."
)
UNKNOWN_FORM = (
    "The trainer computes MTP's loss in a way that the fix does not know. If it divides by each CP "
    "rank's own count of targets, they get unequal weights. All-reduce that count over CP."
)


def wrap(original: Function) -> Function:
    def forward(ctx: object, output: Tensor, mtp_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = _find_normaliser_and_mask(mtp_loss)
        if found and should_fix(ID, MESSAGE):
            _correct(*found)
        return original(ctx, output, mtp_loss, *args, **kwargs)

    return forward


@never_raises(ID)
def _find_normaliser_and_mask(mtp_loss: Tensor) -> tuple[Scalar, Tensor] | None:
    """The known copies compute `scale * (mask * loss)`, and then apply the normaliser."""
    import torch

    from megatron.core import parallel_state

    if not mtp_loss.requires_grad or torch.compiler.is_compiling():
        return None
    if parallel_state.get_context_parallel_world_size() == 1 or _is_called_by_megatron():
        return None
    scalars, mask = read_factors(mtp_loss)
    if mask is None or mask.shape != mtp_loss.shape or len(scalars) > 2:
        warn_skipped(ID, UNKNOWN_FORM)
        return None
    divisors = [scalar for scalar in scalars if scalar.divides]
    if not divisors and len(scalars) < 2:  # every target has the same weight
        return None
    return (divisors or scalars)[0], mask


def _is_called_by_megatron() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("torch.autograd."):
        frame = frame.f_back
    caller = frame.f_back if frame else None  # of MTPLossAutoScaler.apply
    return caller is not None and caller.f_globals["__name__"].startswith("megatron.core.")


def _correct(normaliser: Scalar, mask: Tensor) -> None:
    import torch

    from megatron.core import parallel_state

    count = mask.sum(dtype=torch.float64)
    own = torch.stack([count, torch.ones_like(count) * normaliser.value])
    counts, used = _summing.gather(own, parallel_state.get_context_parallel_group()).T
    total = counts.sum().clamp(min=1)
    if normaliser.divides:
        is_own_count = (used.clamp(min=1) == counts.clamp(min=1)).all()
        is_wrong = is_own_count & ~_summing.are_equal(counts)
        right = len(counts) / total
    else:  # with per-token loss: this rank's main tokens, over its targets
        is_wrong = ~_summing.are_equal(used)
        right = (used * counts.clamp(min=1)).sum() / total

    def replace_gradient(
        outgoing: tuple[Any, ...], incoming: tuple[Tensor, ...]
    ) -> tuple[Any, ...]:
        corrected = incoming[0] * right.to(incoming[0].dtype)
        return tuple(g if g is None else torch.where(is_wrong, corrected, g) for g in outgoing)

    normaliser.node.register_hook(replace_gradient)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="At CP>1, the MTP loss that verl or ms-swift computes itself weights targets wrongly",
    example="At CP=2, one MTP target with gradient 8 on one rank and three with 0 on the other "
    "give gradient 4. It should be 2.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.14")},
    triggers=[
        When(
            "mtp_num_layers and context_parallel_size > 1",
            only_if="the trainer computes MTP's loss itself, as verl and ms-swift do",
        )
    ],
    check_finds=("gradient",),
    targets=[Target(wrap, f"{MTP}:MTPLossAutoScaler.forward(ctx, output, mtp_loss)")],
    report=f"{MEGATRON_LM}/issues/7498",
    upstream_note="the bug is in the trainers' code",
    limit="A copy of the loss that runs under torch.compile is not cured.",
    is_plugin_only=True,
)
