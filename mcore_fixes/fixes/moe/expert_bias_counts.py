"""In bf16 or fp16, the expert bias is steered by rounded token counts.

Casting the model casts the router's counters too, and bf16 cannot count past 256. We widen them
again after the cast, and before each use. With a padding mask, some releases also spread the mask
over the experts instead of the tokens; there we apply it ourselves.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, NotNeeded, Releases, Target, When
from .._upstream import MEGATRON_LM
from ._router_losses import ROUTER

ID = "expert-bias-counts"
BIAS_COUNTED_IN_16_BITS = Releases(fixed_in="0.20")
MASKS_THE_EXPERTS = Releases("0.16", fixed_in="0.20")
COUNTERS = ("local_tokens_per_expert", "global_tokens_per_expert", "ga_steps")


def wrap_cast(original: Function) -> Function:
    """Early, since a CUDA graph that captured the widening would start each replay afresh."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _widen(_narrow_counters(self, True))

    return __init__


def wrap_forward(original: Function) -> Function:
    """For trainers that cast the model themselves."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        _widen(_narrow_counters(self, False))
        return original(self, *args, **kwargs)

    return forward


@inspection(ID)
def _narrow_counters(model: Any, recurse: bool) -> list[Any]:
    modules = model.modules() if recurse else [model]
    found = [module._buffers.get(name) for module in modules for name in COUNTERS]
    return [each for each in found if each is not None and each.element_size() < 4]


def _widen(counters: list[Any] | None) -> None:
    if counters and acts(ID, "the router counted tokens in 16 bits; widened its counters"):
        for counter in counters:
            counter.data = counter.data.float()


def wrap_counting(original: Function) -> Function:
    if _masks_the_tokens(inspect.unwrap(original)):  # without compiling it
        raise NotNeeded("already masks the tokens")

    def _apply_expert_bias(self: Any, routing_map: Any, *args: Any, **kwargs: Any) -> Any:
        mask: Any = args[0] if args else kwargs.get("padding_mask")
        if _counts_with_a_mask(self, routing_map, mask) and acts(
            ID, "the padding mask was to be spread over the experts; applied it to the tokens"
        ):
            routing_map = routing_map & ~mask.unsqueeze(-1)
            args, kwargs = (
                ((None, *args[1:]), kwargs) if args else ((), {**kwargs, "padding_mask": None})
            )
        return original(self, routing_map, *args, **kwargs)

    return _apply_expert_bias


@inspection(ID)
def _counts_with_a_mask(router: Any, routing_map: Any, mask: Any) -> bool:
    import torch

    is_counting = mask is not None and router.enable_expert_bias and torch.is_grad_enabled()
    return bool(
        is_counting and routing_map.dtype == torch.bool and mask.shape == (len(routing_map),)
    )


def _masks_the_tokens(count: Function) -> bool:
    with suppress(Exception):
        import torch

        with torch.enable_grad(), torch.device("cpu"):
            router = SimpleNamespace(
                enable_expert_bias=True, local_tokens_per_expert=torch.zeros(2)
            )
            count(router, torch.ones(2, 2).bool(), torch.tensor([False, True]))
            return bool(router.local_tokens_per_expert.tolist() == [1, 1])
    return False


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
        When("moe_router_enable_expert_bias and (bf16 or fp16)", releases=BIAS_COUNTED_IN_16_BITS),
        When(
            "moe_router_enable_expert_bias",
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
        Target(wrap_forward, f"{ROUTER}.forward(self)"),
        Target(wrap_counting, f"{ROUTER}._apply_expert_bias(self, routing_map)", optional=True),
    ],
    report=f"{MEGATRON_LM}/issues/7081",
    upstream_note="pending for global_aux_loss; the expert bias is fixed in megatron-core "
    f"{BIAS_COUNTED_IN_16_BITS.fixed_in}",
)
