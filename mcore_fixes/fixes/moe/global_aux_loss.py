"""`global_aux_loss` is too weak by the DP size, and wrong after micro batches of unequal size.

Each rank's loss is already its share of the whole, and averaging the gradients over DP divides it
again. The running share of each expert is also divided by the tokens of the current micro batch,
not by their running mean. We probe for both, and correct the loss as it is attached.
"""

from __future__ import annotations

import inspect
import threading
from fractions import Fraction
from functools import partial
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM
from . import _router_losses as losses
from ._router_losses import ROUTER, missing_factor, once, stand_in, state

ID = "global-aux-loss"
ATTACH = "attach_and_log_load_balancing_loss(self, activation, aux_loss_coeff, aux_loss)"
_call = threading.local()  # its `correct` is for the loss that is about to be attached


def wrap_loss(original: Function) -> Function:
    def _apply_global_aux_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        if state.seen is not None:  # a probe, which may be another fix's inside our own call
            return original(self, *args, **kwargs)
        is_padded = bool(kwargs.get("with_padding_mask"))
        faults = _faults(self, is_padded)
        if faults and acts(ID, _message(faults[0])):
            before = self.global_tokens_per_expert.double().sum()
            _call.correct = partial(_corrections, self, before, is_padded, *faults)
        try:
            return original(self, *args, **kwargs)
        finally:
            _call.correct = None

    return _apply_global_aux_loss


def _message(factor: Fraction) -> str | None:
    if factor == 1:
        return None  # only a device synchronisation could tell whether the micro batches differ
    return (
        f"the gradient of global_aux_loss was divided by DP twice; multiplied it by {factor}. To "
        "keep your tuning, divide its coefficient by that."
    )


@inspection(ID)
def _faults(router: Any, is_padded: bool) -> tuple[Fraction, bool] | None:
    """The factor that the gradient lacks, and whether equal micro batches are assumed."""
    if not router.get_aux_loss_coeff("global_aux_loss"):
        return None
    dp = router.tp_dp_cp_group.size() // router.tp_cp_group.size()

    def find() -> tuple[Fraction, bool] | None:
        other, factors = stand_in(router, "global_aux_loss", dp=dp), []
        padding = {"with_padding_mask": True} if is_padded else {}
        for tokens in (6, 2):
            probe = partial(
                other._apply_global_aux_loss, *losses.even_scores(router, tokens), **padding
            )
            factors.append(missing_factor(tokens if router.calculate_per_token_loss else 1, probe))
        return None if factors == [1, 1] else (factors[0], factors[1] != factors[0])

    return once(router, (ID, is_padded), find)


def _corrections(
    router: Any, before: Any, is_padded: bool, factor: Fraction, assumes_equal: bool, rows: int
) -> tuple[Any, Any, Any]:
    """What to multiply the loss by, and its gradient too; and the micro batch's tokens."""
    so_far = router.global_tokens_per_expert.double().sum()
    now, so_far = (
        ((so_far - before) / router.topk).clamp(min=1),
        (so_far / router.topk).clamp(min=1),
    )
    if not assumes_equal:
        return 1, float(factor), now
    assumed = now if is_padded else rows * router.tp_dp_cp_group.size()
    ratio = router.ga_steps * assumed * assumed / (so_far * now)
    weight = now / assumed if router.calculate_per_token_loss else now / now
    return ratio.float(), (weight * float(factor)).float(), now


def wrap_attach(original: Function) -> Function:
    # From 0.20 a padded loss is weighted by this rank's tokens, and that can be overruled.
    takes_tokens = "aux_loss_scale_num_tokens" in inspect.signature(original).parameters

    def attach(self: Any, activation: Any, *args: Any, **kwargs: Any) -> Any:
        correct = getattr(_call, "correct", None)
        if correct is None or state.seen is not None or len(args) < 2:
            return original(self, activation, *args, **kwargs)
        ratio, factor, tokens = correct(len(activation))
        if takes_tokens and self.calculate_per_token_loss:
            factor, kwargs["aux_loss_scale_num_tokens"] = 1, tokens.float()
        # With the coefficient scaled alike, the factor stays out of what is logged.
        coefficient, loss = args[0] * factor, args[1] * ratio * factor
        return original(self, activation, coefficient, loss, *args[2:], **kwargs)

    return attach


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="global_aux_loss balances experts less, the larger the data-parallel size",
    example="At DP=2, the router's gradient of global_aux_loss is 0.5 of plain torch's on the "
    "whole batch. It should be equal.",
    checkpoints="Existing checkpoints still load, but their routers were trained with a "
    "weaker loss than the coefficient says.",
    affected={"megatron-core": Releases("0.15")},
    requires="num_experts and moe_aux_loss_coeff and 'global_aux_loss' in "
    "moe_router_load_balancing_type",
    triggers=[When("data_parallel_size > 1"), When(only_if="the microbatches differ in size")],
    targets=[
        losses.seeing_target(),
        Target(wrap_loss, f"{ROUTER}._apply_global_aux_loss(self, probs)"),
        Target(wrap_attach, f"{ROUTER}.{ATTACH}", innermost=True),
    ],
    report=f"{MEGATRON_LM}/issues/3672",
    opt_in=True,
)
