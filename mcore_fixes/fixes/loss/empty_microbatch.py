"""A microbatch, a CP rank or an MTP head without one valid token makes gradients NaN.

A loss, 0, is divided by its count of tokens, also 0. We hand Megatron a count above 0 instead.
That happens on the device, without a sync, and the backward pass still runs.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix_uncounted
from ...fix import Damage, Fix, Function, NotNeeded, Releases, Target, When
from .._calls import Arguments
from .._probing import probe
from .._step import Correction, LossOutput, ScheduleCall, register
from .._upstream import MEGATRON_LM, MTP

ID = "empty-microbatch"
MAIN_LOSS_DIVIDES_BY_ZERO = Releases(fixed_in="0.15")
MTP_DIVIDES_BY_ZERO = Releases(fixed_in="0.17")
ROUTER_DIVIDES_BY_ZERO = Releases("0.16", fixed_in="0.20")
AUX_LOSS = "megatron.core.transformer.moe.moe_utils:switch_load_balancing_loss_func"
# Safe to divide by, and too small to change the sum if a trainer adds up the ranks' counts.
ALMOST_ZERO = 2.0**-60


def is_concerned(config: Any) -> bool:
    return not config.calculate_per_token_loss


def avoid_zero_tokens(step: ScheduleCall, output: LossOutput) -> LossOutput:
    if _divides_by_zero(step, output) and should_fix_uncounted(ID):
        # Not a clamp, which would change a sum of weights below 1.
        return output._replace(num_tokens=output.num_tokens + (output.num_tokens == 0))
    return output


@never_raises(ID)
def _divides_by_zero(step: ScheduleCall, output: LossOutput) -> bool:
    if not isinstance(output, LossOutput):
        return False
    case = step.config.context_parallel_size, output.loss.requires_grad
    return bool(_gives_nan(step.function, *case, step=step))


@probe(ID)
def _gives_nan(function: Function, cp_size: int, is_training: bool, step: ScheduleCall) -> bool:
    """Code that averages the count over CP itself, as cp-masked-loss's patch, needs the real 0."""
    import torch

    loss = torch.zeros((), device="cpu", requires_grad=is_training).clone()
    no_tokens = torch.zeros((), device="cpu", dtype=torch.int)
    return bool(step.run_on(LossOutput(loss, no_tokens, None), num_moe_experts=None).isnan())


def wrap_roll_tensor(original: Function) -> Function:
    """It returns the rolled loss mask and its sum, which MTP divides a masked loss by."""
    if not MTP_DIVIDES_BY_ZERO.include_installed("megatron-core"):
        raise NotNeeded("This release does not divide MTP's loss by zero.")

    def roll_tensor(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if _has_count(result) and should_fix_uncounted(ID):
            rolled, count = result
            return rolled, count + (count == 0) * ALMOST_ZERO
        return result

    return roll_tensor


@never_raises(ID)
def _has_count(result: object) -> bool:
    import torch

    return isinstance(result, tuple) and len(result) == 2 and torch.is_tensor(result[1])


def wrap_aux_loss(original: Function) -> Function:
    if not ROUTER_DIVIDES_BY_ZERO.include_installed("megatron-core"):
        raise NotNeeded("This release's router takes no padding mask.")

    def switch_load_balancing_loss_func(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(("probs", "tokens_per_expert", "total_num_tokens"), args, kwargs)
        count = arguments.get("total_num_tokens")
        if hasattr(type(count), "dtype") and should_fix_uncounted(ID):
            arguments["total_num_tokens"] = count + (count == 0)
        return arguments.pass_to(original)

    return switch_load_balancing_loss_func


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Gradients are NaN if a microbatch, a CP rank or an MTP head has no valid token",
    example="Of two microbatches, one has gradient 4 and the other is wholly masked. The gradient "
    "is NaN. It should be 2.",
    checkpoints="Existing checkpoints still load. If the trainer does not skip steps with NaN "
    "gradients, those saved after such a step hold NaN weights.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.20")},
    triggers=[
        When(
            "not calculate_per_token_loss",
            releases=MAIN_LOSS_DIVIDES_BY_ZERO,
            only_if="all tokens of a microbatch or of a CP rank are masked",
        ),
        When(
            "mtp_num_layers and not calculate_per_token_loss",
            releases=MTP_DIVIDES_BY_ZERO,
            only_if="all tokens of a microbatch or of a CP rank are masked",
        ),
        When(
            "num_experts and moe_aux_loss_coeff",
            releases=ROUTER_DIVIDES_BY_ZERO,
            only_if="the router is given a padding mask that covers a whole microbatch",
        ),
    ],
    check_finds=("not-finite",),
    targets=[
        register(Correction(ID, MAIN_LOSS_DIVIDES_BY_ZERO, is_concerned, avoid_zero_tokens)),
        Target(wrap_roll_tensor, f"{MTP}:roll_tensor(tensor)", optional=True, innermost=True),
        Target(
            wrap_aux_loss,
            f"{AUX_LOSS}(probs, tokens_per_expert)",
            only_if="total_num_tokens.dtype",  # it is a tensor only under a padding mask
            optional=True,
            innermost=True,
        ),
    ],
    report=f"{MEGATRON_LM}/pull/3396",
    upstream_commit="d7500d4d2a816184ad554432a18cc3018f4b2a97",
    observable=False,
)
