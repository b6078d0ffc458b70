"""Probing how strongly a router attaches its losses, for aux-loss-scale and global-aux-loss.

Releases differ in which factors they apply, and a backport or a trainer may have added some. So a
fix runs a copy of the router once, on a few CPU values whose right loss is known. It cures only a
factor that its bug explains.
"""

from __future__ import annotations

import copy
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ...engine import unwrapping
from ...engine.gate import run_while_tracing
from ...fix import Function
from .._backends import ProbeGroup

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.transformer.moe.router import TopKRouter

MOE_UTILS = "megatron.core.transformer.moe.moe_utils"
ROUTER_MODULE = "megatron.core.transformer.moe.router"
ROUTER = f"{ROUTER_MODULE}:TopKRouter"
SCALER = f"{MOE_UTILS}:MoEAuxLossAutoScaler"
LOSS_METHODS = ("apply_", "_apply_", "attach_")  # how their names begin
IS_COPY = "_mcore_fixes_is_a_probes_copy"  # the router's attribute: no fix acts on that one


class RouterInputs(NamedTuple):
    probs: Tensor
    scores_for_aux_loss: Tensor
    routing_map: Tensor


def measure_missing_factor(right: float, run: Callable[[], Any]) -> Fraction:
    """What the loss that `run` attaches to its result has to be multiplied by."""
    import torch

    with torch.enable_grad():
        result = run()
    saved = getattr(result.grad_fn, "saved_tensors", None)
    return to_factor(right, float(saved[0].detach()) if saved else 0)


def to_factor(right: float, found: float) -> Fraction:
    """0 if nothing was found."""
    if not found:
        return Fraction(0)
    exact = Fraction(right / found)
    nearest = exact.limit_denominator(1024)
    return nearest if abs(nearest / exact - 1) < 1e-5 else exact


def copy_for_probe(router: TopKRouter, tp_cp_size: int, dp_size: int = 1) -> Any:
    """A copy that logs nothing, has no real group, and has coefficients of 1.

    The coefficients are the trainer's business, whether it sets them or computes them.
    """
    import torch

    for name in vars(router):
        if name.startswith(LOSS_METHODS) and callable(vars(router)[name]):
            raise LookupError(f"other code has replaced {name} on this router")
    config = copy.copy(router.config)
    vars(config).update(
        moe_aux_loss_coeff=1.0,
        moe_z_loss_coeff=1.0,
        moe_router_fusion=False,
        moe_router_aux_loss_fusion=False,
    )
    counters = {
        "global_tokens_per_expert": torch.zeros(_num_experts(router), device="cpu"),
        "ga_steps": torch.zeros((), device="cpu"),
    }
    twin = object.__new__(type(router))
    # Not what a trainer has put on the instance, which would still be bound to the real router.
    # Nor another fix's state, which would correct the probe.
    own = {name: v for name, v in vars(router).items() if not name.startswith("_mcore_fixes")}
    vars(twin).update({name: v for name, v in own.items() if not callable(v)})
    vars(twin).update(
        config=config,
        get_aux_loss_coeff=lambda aux_loss_type: 1.0,
        layer_number=None,
        is_mtp_layer=False,
        tp_cp_group=ProbeGroup(tp_cp_size),
        tp_dp_cp_group=ProbeGroup(tp_cp_size * dp_size),
        _buffers=counters,
    )
    vars(twin)[IS_COPY] = True
    return twin


def make_even_inputs(router: TopKRouter, num_tokens: int) -> RouterInputs:
    """Inputs whose balancing loss, summed over the ranks, is 1."""
    import torch

    num_experts = _num_experts(router)
    scores = torch.full(
        (num_tokens, num_experts), 1 / num_experts, device="cpu", requires_grad=True
    )
    is_chosen = torch.arange(num_experts, device="cpu") < router.topk
    return RouterInputs(scores.clone(), scores, is_chosen.repeat(num_tokens, 1))


def _num_experts(router: TopKRouter) -> int:
    assert router.num_experts is not None
    return router.num_experts


def may_use(router: TopKRouter, aux_loss_type: str) -> bool:
    """This never calls a trainer's own `get_aux_loss_coeff`, which may count its calls."""
    if aux_loss_type == "global_aux_loss" and router.global_tokens_per_expert is None:
        return False
    if "get_aux_loss_coeff" in router.__dict__ or _is_a_trainers(type(router).get_aux_loss_coeff):
        return True
    return bool(router.get_aux_loss_coeff(aux_loss_type))


@run_while_tracing
def _is_a_trainers(function: Function) -> bool:
    return unwrapping.is_changed_by_others(function)
