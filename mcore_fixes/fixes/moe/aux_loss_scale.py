"""The router's auxiliary and z losses are weaker, or stronger, than their coefficients say.

Their gradients miss the CP size and, under per-token loss, TP x CP and the micro-batch size; with
a padding mask one release counts TP x CP twice. We probe by how much the installed code is off for
each loss, and scale its gradient by that. The logged values stay.
"""

from __future__ import annotations

import inspect
import math
import threading
from fractions import Fraction
from functools import partial
from types import SimpleNamespace
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._step import config_of, dry_step, is_whole_step, step_target
from .._upstream import MEGATRON_LM
from . import _router_losses as losses
from ._router_losses import ROUTER, SCALER, missing_factor, once, stand_in, state

ID = "aux-loss-scale"
_step = threading.local()  # its `factor` is for the scale that the schedule is about to set


def _cures(loss: str, factor: Fraction | None) -> bool:
    # Up to 0.11 the factor grows with the tokens, which would make a new line for each length.
    named = "the tokens of a micro batch" if factor and factor > 1000 else factor
    return factor not in (None, 1) and acts(
        ID,
        f"the gradient of {loss} was off by a factor; multiplied it by {named}. To keep your "
        "tuning, divide its coefficient by that.",
    )


def _router_method(original: Function, loss: str, find_factor: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        factor = None if state.seen is not None else find_factor(self, args, kwargs)
        if not _cures(loss, factor):
            return original(self, *args, **kwargs)
        with losses.scaled(float(factor or 1)):
            return original(self, *args, **kwargs)

    return method


def wrap_z_loss(original: Function) -> Function:
    return _router_method(original, "the z loss", partial(_z_factor, "moe_z_loss_coeff"))


def wrap_only_loss(original: Function) -> Function:
    """Up to 0.13 the balancing loss needs real groups, but is scaled just as the z loss is."""
    return _router_method(original, "the auxiliary loss", partial(_z_factor, "moe_aux_loss_coeff"))


def wrap_balancing_loss(original: Function) -> Function:
    kind = original.__name__[len("_apply_") :]
    return _router_method(original, kind, partial(_balancing_factor, kind))


@inspection(ID)
def _z_factor(coefficient: str, router: Any, args: Any, kwargs: Any) -> Fraction | None:
    import torch

    config = router.config
    is_on = router.training and torch.is_grad_enabled() and getattr(config, coefficient)
    if not (config.calculate_per_token_loss and is_on):
        return None
    counts_tokens = hasattr(router, "calculate_per_token_loss")  # or the factor depends on them
    tokens = 2 if counts_tokens else len(args[0] if args else kwargs["activation"])

    def find() -> Fraction:
        logits = torch.ones(tokens, 2, device="cpu")
        probe = partial(stand_in(router).apply_z_loss, logits)
        return missing_factor(tokens * (1 + math.log(2)) ** 2, probe)

    return once(router, tokens, find)


@inspection(ID)
def _balancing_factor(kind: str, router: Any, args: Any, kwargs: Any) -> Fraction | None:
    if not (router.config.calculate_per_token_loss and router.get_aux_loss_coeff(kind)):
        return None
    sizes = {**dict(zip(("seq_length", "bsz"), args[3:])), **kwargs}
    shape = (2, sizes["bsz"]) if kind == "seq_aux_loss" else ()
    padding = {"with_padding_mask": True} if kwargs.get("with_padding_mask") else {}

    def find() -> Fraction:
        tokens, other = math.prod(shape or [2]), stand_in(router, kind, router.tp_cp_group.size())
        method = getattr(other, f"_apply_{kind}")
        return missing_factor(
            tokens, partial(method, *losses.even_scores(router, tokens), *shape, **padding)
        )

    return once(router, (kind, shape, bool(padding)), find)


def wrap_step(original: Function) -> Function:
    is_whole = is_whole_step(original)
    signature, found = inspect.signature(original), SimpleNamespace()

    @inspection(ID)
    def find_factor(args: Any, kwargs: Any) -> Fraction | None:
        from megatron.core import parallel_state

        config = config_of(is_whole, args, kwargs)
        if not getattr(config, "num_moe_experts", None) or not _has_a_loss(config):
            return None
        given = signature.bind(*args, **kwargs).arguments
        count = given["num_microbatches"]
        cp = given.get("cp_group_size") or max(parallel_state.get_context_parallel_world_size(), 1)
        right = 1 if config.calculate_per_token_loss else cp / count
        probe = partial(dry_step, original, given)
        return once(
            found,
            (config.calculate_per_token_loss, cp, count),
            partial(missing_factor, right, probe),
        )

    def step(*args: Any, **kwargs: Any) -> Any:
        factor = find_factor(args, kwargs)
        _step.factor = float(factor or 1) if _cures("each router loss", factor) else None
        try:
            return original(*args, **kwargs)
        finally:
            _step.factor = None

    return step


def _has_a_loss(config: Any) -> bool:
    import torch

    return bool(torch.is_grad_enabled() and (config.moe_aux_loss_coeff or config.moe_z_loss_coeff))


def wrap_set_scale(original: Function) -> Function:
    def set_loss_scale(scale: Any, *args: Any, **kwargs: Any) -> Any:
        if state.seen is not None:
            return state.seen.append(float(scale))
        factor = getattr(_step, "factor", None)
        return original(scale if factor is None else scale * factor, *args, **kwargs)

    return set_loss_scale


MISSES_CP = Releases(fixed_in="0.16")
MISSES_TOKENS = Releases(fixed_in="0.12")
MISSES_TP_CP = Releases(fixed_in="0.19")
MISSES_BATCH = Releases("0.16", fixed_in="0.19")
COUNTS_TP_CP_TWICE = Releases("0.19", fixed_in="0.20")

FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Experts are balanced less than the coefficient says, at CP>1 or with per-token loss",
    example="At TP=2 with per-token loss and a padded micro batch of 4, the gradient of "
    "seq_aux_loss is 0.25 of plain torch's. It should be equal.",
    checkpoints="Existing checkpoints still load, but their routers were trained with another "
    "strength of these losses than the coefficients say.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.20")},
    requires="num_experts and (moe_aux_loss_coeff and 'aux_loss' in "
    "moe_router_load_balancing_type or moe_z_loss_coeff)",
    triggers=[
        When("context_parallel_size > 1 and not calculate_per_token_loss", releases=MISSES_CP),
        When("calculate_per_token_loss", releases=MISSES_TOKENS),
        When(
            "calculate_per_token_loss and tensor_model_parallel_size * context_parallel_size > 1",
            releases=MISSES_TP_CP,
        ),
        When(
            "calculate_per_token_loss and micro_batch_size > 1 and 'seq_aux_loss' in "
            "moe_router_load_balancing_type",
            releases=MISSES_BATCH,
        ),
        When(
            "calculate_per_token_loss and tensor_model_parallel_size * context_parallel_size > 1",
            releases=COUNTS_TP_CP_TWICE,
            only_if="the router is given a padding mask",
        ),
    ],
    targets=[
        losses.seeing_target(),
        Target(losses.wrap_backward, f"{SCALER}.backward(ctx)"),
        Target(wrap_z_loss, f"{ROUTER}.apply_z_loss(self, logits)"),
        Target(wrap_only_loss, f"{ROUTER}.apply_load_balancing_loss(self)", optional=True),
        *(
            Target(wrap_balancing_loss, f"{ROUTER}._apply_{call}", optional=True, innermost=True)
            for call in (
                "aux_loss(self, probs, scores_for_aux_loss, routing_map)",
                "seq_aux_loss(self, probs, scores_for_aux_loss, routing_map, seq_length, bsz)",
                "global_aux_loss(self, probs, scores_for_aux_loss, routing_map)",
            )
        ),
        step_target(wrap_step),
        Target(wrap_set_scale, f"{SCALER}.set_loss_scale(scale)", innermost=True),
    ],
    report=f"{MEGATRON_LM}/pull/5047",
    upstream_commit="f6e0d425a53991366a8c4d62209e4414f9bc8378 "
    "9ef8a2a4208565d1d68728b864bcd873a7443f8a e3fe5508c9a969b32f0b9731f888f828b6eee2f0",
)
