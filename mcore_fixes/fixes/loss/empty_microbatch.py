"""A microbatch, a CP rank or an MTP head without one valid token makes every gradient NaN.

Its loss, 0, is divided by its count of tokens, also 0. Where a dry run shows that the installed
code does so, we hand it 1 for a count of 0. That happens on the device, without synchronising,
and the backward pass still runs.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._step import TRUE_COUNT, adjusting_the_loss, dry_step, step_target
from .._upstream import MEGATRON_LM
from ._mtp import MTP, dry_run

ID = "empty-microbatch"
MAIN_LOSS_DIVIDES_BY_ZERO = Releases(fixed_in="0.15")


def _at_least_one(count: Any) -> Any:
    """Not a clamp, which would change a sum of weights below 1."""
    import torch

    raised = torch.as_tensor(count + (count == 0))
    setattr(raised, TRUE_COUNT, count)
    return raised


def wrap_step(original: Function) -> Function:
    found: list[bool] = []

    @inspection(ID)
    def divides_by_zero(args: Any, kwargs: Any) -> bool:
        import torch

        if not found:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            none = torch.zeros((), dtype=torch.int, device="cpu")
            dense = {"num_moe_experts": None, "_hybrid_has_moe_layers": False}
            found.append(bool(dry_step(original, given, none, **dense).isnan()))
        return found[0]

    def adjust(outputs: Any, config: Any, args: Any, kwargs: Any) -> Any:
        if divides_by_zero(args, kwargs) and acts(ID, None):
            return outputs[0], _at_least_one(outputs[1]), outputs[2]
        return None

    return adjusting_the_loss(original, adjust)


@functools.lru_cache(maxsize=None)
def _mtp_divides_by_zero() -> bool:
    process = vars(sys.modules[MTP]).get("process_mtp_loss")
    if process is None:  # its predecessors use the count for that division alone
        return True
    gradient, asks_the_group = dry_run(process, 0.0)
    return not asks_the_group and bool(gradient.isnan())


@inspection(ID)
def _is_a_divisor(result: Any) -> bool:
    return isinstance(result, tuple) and result[1] is not None and _mtp_divides_by_zero()


def wrap_roll(original: Function) -> Function:
    def roll_tensor(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)  # the rolled mask, and its sum
        if _is_a_divisor(result) and acts(ID, None):
            return result[0], _at_least_one(result[1])
        return result

    return roll_tensor


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Gradients are NaN if a microbatch, a CP rank or an MTP head has no valid token",
    example="Of two microbatches, one has gradient 4 and the other is wholly masked. The gradient "
    "is NaN. It should be 2.",
    checkpoints="Existing checkpoints still load. If the trainer does not skip steps with NaN "
    "gradients, those saved after such a step hold NaN weights.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.17")},
    requires="not calculate_per_token_loss",
    triggers=[
        When(
            releases=MAIN_LOSS_DIVIDES_BY_ZERO,
            only_if="all tokens of a microbatch or of a CP rank are masked",
        ),
        When("mtp_num_layers", only_if="all tokens of a microbatch or of a CP rank are masked"),
    ],
    targets=[
        step_target(wrap_step),
        Target(wrap_roll, f"{MTP}:roll_tensor(tensor)", optional=True, innermost=True),
    ],
    report=f"{MEGATRON_LM}/pull/3396",
    upstream_commit="d7500d4d2a816184ad554432a18cc3018f4b2a97",
    observable=False,
)
