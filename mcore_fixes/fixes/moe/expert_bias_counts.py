"""In bf16 or fp16, the expert bias is steered by rounded token counts.

Casting the model casts the router's counters too, and bf16 cannot count past 256. We widen them
again after the cast, and before each use. With a padding mask, some releases also spread the mask
over the experts instead of the tokens; there we apply it ourselves.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ...engine import unwrapping
from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, NotNeeded, Releases, Target, When
from .._calls import Arguments
from .._upstream import MEGATRON_LM
from ._router import ROUTER

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from megatron.core.transformer.moe.router import TopKRouter

ID = "expert-bias-counts"
BIAS_COUNTED_IN_16_BITS = Releases(fixed_in="0.20")
MASKS_THE_EXPERTS = Releases("0.16", fixed_in="0.20")
COUNTERS = ("local_tokens_per_expert", "global_tokens_per_expert", "ga_steps")
NARROW_COUNTERS = (
    "The router counts tokens in 16 bits, which round the counts. The fix makes its counters fp32."
)
WRONG_MASKING = (
    "Megatron applies the padding mask to the experts instead of the tokens as it counts for the "
    "expert bias. The fix applies it to the tokens."
)


def wrap_cast(original: Function) -> Function:
    """Early, since a CUDA graph that captured the widening would start each replay afresh."""

    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        counters = _find_narrow_counters(self, recurse=True)
        if counters and should_fix(ID, NARROW_COUNTERS):
            _widen(counters)

    return __init__


def wrap_forward(original: Function) -> Function:
    """For trainers that cast the model themselves."""
    import torch

    widen_eagerly = torch.compiler.disable(_widen)  # a compiled graph cannot change a dtype

    def forward(self: TopKRouter, *args: Any, **kwargs: Any) -> Any:
        counters = _find_narrow_counters(self, recurse=False)
        if counters and should_fix(ID, NARROW_COUNTERS):
            widen_eagerly(counters)
        return original(self, *args, **kwargs)

    return forward


@never_raises(ID)
def _find_narrow_counters(model: Module, recurse: bool) -> list[Tensor]:
    modules = model.modules() if recurse else [model]
    counters = [module._buffers.get(name) for module in modules for name in COUNTERS]
    return [each for each in counters if each is not None and each.element_size() < 4]


def _widen(counters: list[Tensor]) -> None:
    for counter in counters:
        counter.data = counter.data.float()


def wrap_counting(original: Function) -> Function:
    if not MASKS_THE_EXPERTS.include_installed("megatron-core") or _masks_the_tokens(original):
        raise NotNeeded("_apply_expert_bias applies the padding mask to the tokens.")

    def _apply_expert_bias(self: TopKRouter, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(("routing_map", "padding_mask"), args, kwargs)
        routing_map, padding_mask = arguments.get("routing_map"), arguments.get("padding_mask")
        if _counts_with_a_mask(self, routing_map, padding_mask) and should_fix(ID, WRONG_MASKING):
            arguments["routing_map"] = routing_map & ~padding_mask.unsqueeze(-1)
            arguments["padding_mask"] = None
            return arguments.pass_to(partial(original, self))
        return original(self, *args, **kwargs)

    return _apply_expert_bias


@never_raises(ID)
def _counts_with_a_mask(router: TopKRouter, routing_map: Tensor, mask: Tensor | None) -> bool:
    import torch

    if mask is None or not router.enable_expert_bias or not torch.is_grad_enabled():
        return False
    return routing_map.dtype == torch.bool and mask.shape == (len(routing_map),)


def _masks_the_tokens(apply_expert_bias: Function) -> bool:
    """Probes upstream's own function, without a trainer's wrappers and without compiling it."""
    import torch

    upstream = inspect.unwrap(unwrapping.look_beneath(apply_expert_bias, "_apply_expert_bias"))
    counts = torch.zeros(2, device="cpu")
    router = SimpleNamespace(enable_expert_bias=True, local_tokens_per_expert=counts)
    routing_map = torch.ones(2, 2, dtype=torch.bool, device="cpu")
    with suppress(Exception), torch.enable_grad():
        if unwrapping.is_from_upstream(upstream):
            upstream(router, routing_map, torch.tensor([False, True], device="cpu"))
    return counts.tolist() == [1, 1]


BIAS_MOVES = "moe_router_enable_expert_bias and moe_router_bias_update_rate"

FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Aux-loss-free balancing steers the expert bias wrongly, or not at all, in bf16",
    example="Two experts get 1028 and 1027 tokens over four micro batches in bf16, and are counted "
    "as 1024 each, so their biases do not move. They should move by -1 and 1 steps.",
    checkpoints="Existing checkpoints still load, but hold an expert bias that was steered by "
    "wrong counts. It adapts over the following steps.",
    affected={"megatron-core": Releases("0.11")},
    requires="num_experts",
    triggers=[
        When(f"{BIAS_MOVES} and (bf16 or fp16)", releases=BIAS_COUNTED_IN_16_BITS),
        When(
            BIAS_MOVES,
            releases=MASKS_THE_EXPERTS,
            only_if="the router is given a padding mask",
        ),
        When(
            "moe_aux_loss_coeff and 'global_aux_loss' in moe_router_load_balancing_type and "
            "(bf16 or fp16)"
        ),
    ],
    targets=[
        Target(wrap_cast, "megatron.core.transformer.module:Float16Module.__init__(self)"),
        Target(
            wrap_forward,
            f"{ROUTER}.forward(self)",
            only_if="self.enable_expert_bias self.global_tokens_per_expert",
        ),
        Target(
            wrap_counting,
            f"{ROUTER}._apply_expert_bias(self, routing_map)",
            optional=True,
            only_if="padding_mask",
        ),
    ],
    report=f"{MEGATRON_LM}/issues/7081",
    upstream_note="pending for global_aux_loss; the expert bias is fixed in megatron-core "
    f"{BIAS_COUNTED_IN_16_BITS.fixed_in}",
)
