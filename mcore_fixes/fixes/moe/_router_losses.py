"""Measuring and scaling what a router hands to `MoEAuxLossAutoScaler`.

Releases differ in which factors they apply, and some faults cancel. So a fix does not go by the
release: it runs a copy of the router once on a few CPU values whose right loss is known.
"""

from __future__ import annotations

import copy
import threading
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, Callable, Iterator, TypeVar

from ...fix import Function, Target
from .._backends import SilentGroup

T = TypeVar("T")

MOE_UTILS = "megatron.core.transformer.moe.moe_utils"
ROUTER = "megatron.core.transformer.moe.router:TopKRouter"
SCALER = f"{MOE_UTILS}:MoEAuxLossAutoScaler"


class _State(threading.local):
    factor: Any = None  # for the gradient of the loss that is being attached
    seen: list[float] | None = None  # during a probe


state = _State()


def wrap_forward(original: Function) -> Function:
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if state.seen is not None:
            state.seen.append(float(args[1]))
        elif state.factor is not None:
            ctx.mcore_fixes_factor = state.factor
        return original(ctx, *args, **kwargs)

    return forward


def wrap_backward(original: Function) -> Function:
    def backward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        grads = original(ctx, *args, **kwargs)
        factor = getattr(ctx, "__dict__", {}).get("mcore_fixes_factor")
        return grads if factor is None else (grads[0], grads[1] * factor, *grads[2:])

    return backward


def seeing_target() -> Target:
    """What a probe needs. Whichever fix comes first installs it, and the other finds it."""
    return Target(wrap_forward, f"{SCALER}.forward(ctx, output, aux_loss)")


@contextmanager
def scaled(factor: Any) -> Iterator[None]:
    """Multiply the gradient of a loss that is attached meanwhile. What is logged stays."""
    state.factor = factor
    try:
        yield
    finally:
        state.factor = None


def missing_factor(right: float, probe: Callable[[], Any]) -> Fraction:
    """By how much the last value that `probe` attaches, or sets as the scale, falls short."""
    state.seen = []
    try:
        probe()
        return Fraction(right / state.seen[-1]).limit_denominator(1000)
    finally:
        state.seen = None


def once(holder: Any, key: Any, find: Callable[[], T]) -> T:
    found: dict[Any, T] = vars(holder).setdefault("_mcore_fixes_probed", {})
    if key not in found:
        found[key] = find()
    return found[key]


def stand_in(router: Any, kind: str = "", tp_cp: int = 1, dp: int = 1) -> Any:
    """A copy that logs nothing and has coefficients of one. For a `kind` of loss, no real group."""
    import torch

    other, config = copy.copy(router), copy.copy(router.config)
    vars(config).update(moe_aux_loss_coeff=1.0, moe_z_loss_coeff=1.0)
    vars(config).update(moe_router_fusion=False, moe_router_aux_loss_fusion=False)
    counts, steps = torch.zeros(router.num_experts, device="cpu"), torch.zeros((), device="cpu")
    vars(other).update(config=config, layer_number=None, is_mtp_layer=False, routing_type=kind)
    vars(other).update(_buffers={"global_tokens_per_expert": counts, "ga_steps": steps})
    if kind:
        vars(other).update(tp_cp_group=SilentGroup(tp_cp), tp_dp_cp_group=SilentGroup(tp_cp * dp))
    return other


def even_scores(router: Any, tokens: int) -> tuple[Any, Any, Any]:
    """Probabilities, scores and a routing map whose balancing loss, summed over ranks, is one."""
    import torch

    scores = torch.full((tokens, router.num_experts), 1 / router.num_experts, device="cpu")
    chosen = torch.arange(router.num_experts, device="cpu") < router.topk
    return scores, scores, chosen.repeat(tokens, 1)
