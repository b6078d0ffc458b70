"""With an expert capacity, padding pushes real tokens out.

Tokens are dropped without a look at the padding mask. We take padding out of the experts that are
over their capacity. The capacity itself stays, since dispatchers size their buffers by it.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix_uncounted
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, during, parameter_names
from ._router import ROUTER

if TYPE_CHECKING:
    from torch import Tensor

ID = "padding-takes-capacity"
DROPPING = "apply_router_token_dropping(routing_probs, routing_map)"

_padding_mask: ContextVar[Tensor | None] = ContextVar("padding_mask", default=None)


def wrap_router(original: Function) -> Function:
    names = parameter_names(original)

    def forward(*args: Any, **kwargs: Any) -> Any:
        mask = Arguments(names, args, kwargs).get("padding_mask")
        if mask is None:
            return original(*args, **kwargs)
        with during(_padding_mask, mask):
            return original(*args, **kwargs)

    return forward


def wrap_dropping(original: Function) -> Function:
    names = parameter_names(original)

    def apply_router_token_dropping(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(names, args, kwargs)
        is_kept = _find_routes_to_keep(arguments)
        if is_kept is not None and should_fix_uncounted(ID):
            arguments["routing_probs"] = arguments.get("routing_probs") * is_kept
            arguments["routing_map"] = arguments.get("routing_map") & is_kept
        return arguments.pass_to(original)

    return apply_router_token_dropping


@never_raises(ID)
def _find_routes_to_keep(arguments: Arguments) -> Tensor | None:
    mask, routes = _padding_mask.get(), arguments.get("routing_map")
    if mask is None:
        return None
    from megatron.core.transformer.moe.moe_utils import get_capacity

    tokens, experts = routes.shape
    topk, factor = arguments.get("router_topk"), arguments.get("capacity_factor")
    is_full = routes.sum(0) > get_capacity(tokens * topk, experts, factor)
    is_kept: Tensor = ~(mask.reshape(tokens, 1).bool() & is_full)
    return is_kept


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With an expert capacity, padding pushes real tokens out of their experts",
    example="An expert has room for 4 tokens, and gets 4 real ones and 4 of padding. It keeps 0 "
    "real ones. It should keep 4.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16")},
    triggers=[
        When(
            "num_experts and moe_expert_capacity_factor",
            only_if="the model is given a padding mask",
        )
    ],
    targets=[
        Target(
            wrap_router,
            f"{ROUTER}.forward(self)",
            only_if="self.config.moe_expert_capacity_factor",
        ),
        # Under the router's own name for it, which a trainer's patch of moe_utils does not reach.
        Target(wrap_dropping, f"{ROUTER.partition(':')[0]}:{DROPPING}"),
    ],
    observable=False,
)
