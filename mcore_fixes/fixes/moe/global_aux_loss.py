"""`global_aux_loss` is too weak by the DP size, and wrong after microbatches of unequal size.

Each rank's loss is already its share of the whole, and averaging the gradients over DP divides it
again. The running share of each expert is also divided by the tokens of the current microbatch,
not by their running mean. We probe for both, and correct the loss as it is attached.

Compiled, the backward pass reads the count of microbatches after it has been raised once more. So
this one method always runs eagerly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from ...engine.gate import (
    is_on,
    is_watching,
    never_raises,
    note_entered,
    should_fix,
    should_fix_uncounted,
    warn_skipped,
)
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, parameter_names
from .._probing import probe
from .._upstream import MEGATRON_LM
from ._router import (
    IS_COPY,
    ROUTER,
    copy_for_probe,
    make_even_inputs,
    may_use,
    measure_missing_factor,
)

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.transformer.moe.router import TopKRouter

ID = "global-aux-loss"
ATTACH = "attach_and_log_load_balancing_loss(self, activation, aux_loss_coeff, aux_loss)"
STATE = "_mcore_fixes_global_aux_loss"  # the router's attribute
NO_BUG = (1, False)
COMPILED = (
    "Under torch.compile, the gradient of global_aux_loss would be too weak by up to half. The fix "
    "computes that loss outside the compiled graph."
)
OTHER_CODE = (
    "Other code changes how strongly global_aux_loss is scaled, so the fix leaves it alone. "
    "Megatron makes it too weak by the DP size: check that your code allows for that."
)


@dataclass
class RouterState:
    has_own_coefficient: bool | None = None
    # While a loss is computed:
    routed_before: Tensor | None = None  # the router's count before this microbatch
    is_padded: bool = False
    missing_factor: int = 1
    assumes_equal_sizes: bool = False


def wrap_loss(original: Function) -> Function:
    import torch

    names = parameter_names(original)[1:]

    def call_with_state(self: TopKRouter, *args: Any, **kwargs: Any) -> Any:
        state: RouterState = vars(self).setdefault(STATE, RouterState())
        state.is_padded = bool(Arguments(names, args, kwargs).get("with_padding_mask"))
        bugs = may_use(self, "global_aux_loss") and _find_bugs(self, state.is_padded)
        if bugs and bugs != NO_BUG:
            state.missing_factor, state.assumes_equal_sizes = bugs
            state.routed_before = _count_routed_tokens(self)
        try:
            return original(self, *args, **kwargs)
        finally:
            state.routed_before = None

    call_eagerly = torch.compiler.disable(call_with_state)

    def _apply_global_aux_loss(self: TopKRouter, *args: Any, **kwargs: Any) -> Any:
        note_entered(__name__)
        if not _is_real(self) or not is_watching(ID):
            return original(self, *args, **kwargs)
        if torch.compiler.is_compiling() and not should_fix(ID, COMPILED):
            return original(self, *args, **kwargs)
        return call_eagerly(self, *args, **kwargs)

    return _apply_global_aux_loss


@never_raises(ID)
def _is_real(router: TopKRouter) -> bool:
    return router.global_tokens_per_expert is not None and not hasattr(router, IS_COPY)


def _should_correct(missing_factor: int, assumes_equal_sizes: bool) -> bool:
    if missing_factor > 1:
        return should_fix(
            ID,
            "Megatron divides the gradient of global_aux_loss by the DP size twice. The fix "
            f"multiplies it by {missing_factor}. To keep your tuning, divide the coefficient by "
            "that.",
        )
    # Only a device sync could tell whether the microbatches differ in size.
    return assumes_equal_sizes and should_fix_uncounted(ID)


@never_raises(ID)
def _has_own_coefficient(router: TopKRouter, used: float, missing_factor: int) -> bool:
    """Whether a trainer's `get_aux_loss_coeff` departs from the config. The probe cannot see it."""
    configured: Any = router.config.moe_aux_loss_coeff
    if isinstance(configured, list):
        configured = configured[router.routing_type.index("global_aux_loss")]
    if math.isclose(used, configured):
        return False
    if not math.isclose(used, configured * missing_factor):
        warn_skipped(ID, OTHER_CODE)
    return True


@probe(ID)
def _find_bugs(router: TopKRouter, is_padded: bool) -> tuple[int, bool]:
    """The factor that the gradient lacks, and whether equal microbatches are assumed.

    After 6 tokens and then 2, that bug takes the mean of 4 for the second microbatch's 2.
    """
    dp_size = router.tp_dp_cp_group.size() // router.tp_cp_group.size()
    if dp_size == 1 and not is_on(ID):
        return 1, True  # there is nothing to count, so the trainer's code need not be probed
    twin = copy_for_probe(router, tp_cp_size=1, dp_size=dp_size)
    options = {"with_padding_mask": True} if is_padded else {}

    def measure(num_tokens: int) -> Fraction:
        right = num_tokens if router.calculate_per_token_loss else 1
        inputs = make_even_inputs(twin, num_tokens)
        return measure_missing_factor(
            right, partial(twin._apply_global_aux_loss, *inputs, **options)
        )

    first, second = measure(6), measure(2)
    if first in (1, dp_size) and second in (first, first / 2):
        return int(first), second != first
    warn_skipped(ID, OTHER_CODE)
    return NO_BUG


def wrap_attach(original: Function) -> Function:
    names = parameter_names(original)[1:]
    # From 0.20 a padded loss is weighted by this rank's tokens, and that can be overruled.
    takes_num_tokens = "aux_loss_scale_num_tokens" in names

    def attach(self: TopKRouter, *args: Any, **kwargs: Any) -> Any:
        state = getattr(self, "__dict__", {}).get(STATE)
        if state is None or state.routed_before is None:
            return original(self, *args, **kwargs)
        arguments = Arguments(names, args, kwargs)
        missing_factor, assumes_equal_sizes = state.missing_factor, state.assumes_equal_sizes
        # This is decided once, so that a coefficient that follows a schedule makes no jump.
        if missing_factor > 1 and state.has_own_coefficient is None:
            used = arguments.get("aux_loss_coeff")
            state.has_own_coefficient = _has_own_coefficient(self, used, missing_factor)
        if state.has_own_coefficient or not _should_correct(missing_factor, assumes_equal_sizes):
            return original(self, *args, **kwargs)
        routed = _count_routed_tokens(self)
        tokens_now = ((routed - state.routed_before) / self.topk).clamp(min=1)
        tokens_so_far = (routed / self.topk).clamp(min=1)

        # `ratio` corrects the loss itself, and `factor` only its gradient.
        ratio: Tensor | float = 1.0
        factor: Tensor | float = float(missing_factor)
        if assumes_equal_sizes:
            unpadded = len(arguments.get("activation")) * self.tp_dp_cp_group.size()
            assumed = tokens_now if state.is_padded else unpadded
            ratio = (
                cast("Tensor", self.ga_steps) * assumed * assumed / (tokens_so_far * tokens_now)
            ).float()
            if self.calculate_per_token_loss:
                factor = (tokens_now / assumed * factor).float()
        if takes_num_tokens and self.calculate_per_token_loss:
            arguments["aux_loss_scale_num_tokens"] = tokens_now.float()
            factor = 1.0
        # With the coefficient scaled alike, the factor stays out of what is logged.
        arguments["aux_loss_coeff"] = arguments.get("aux_loss_coeff") * factor
        arguments["aux_loss"] = arguments.get("aux_loss") * ratio * factor
        return arguments.pass_to(partial(original, self))

    return attach


def _count_routed_tokens(router: TopKRouter) -> Tensor:
    return cast("Tensor", router.global_tokens_per_expert).double().sum()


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
    triggers=[
        When("data_parallel_size > 1"),
        When(only_if="the microbatches differ in size, or the router is compiled"),
    ],
    check_finds=("gradient",),
    targets=[
        Target(
            wrap_loss,
            f"{ROUTER}._apply_global_aux_loss(self, probs)",
            innermost=True,
            only_if="self.global_tokens_per_expert",
            runs_in="TopKRouter",
        ),
        Target(wrap_attach, f"{ROUTER}.{ATTACH}", innermost=True),
    ],
    report=f"{MEGATRON_LM}/issues/3672",
)
