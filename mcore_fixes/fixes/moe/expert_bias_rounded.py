"""Casting the model to 16 bits rounds a pretrained expert bias.

The router widens its bias again later, but by then the values are rounded, and so is whatever a
converter has copied in. We keep the fp32 buffers across the cast.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix_uncounted
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from .._upstream import MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

ID = "expert-bias-rounded"
# The last three are those of quantile balancing.
BUFFERS = ("expert_bias", "qb_beta", "qb_beta_accum", "qb_bin_bounds")


def wrap(original: Function) -> Function:
    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        kept = _find_biases(Arguments(("config", "module"), args, kwargs).get("module"))
        original(self, *args, **kwargs)
        for router, name, values in kept or ():
            if router._buffers[name].dtype != values.dtype and should_fix_uncounted(ID):
                router._buffers[name] = values

    return __init__


@never_raises(ID)
def _find_biases(model: Module) -> list[tuple[Any, str, Tensor]]:
    routers = [each for each in model.modules() if hasattr(each, "enable_expert_bias")]
    found = [(router, name, router._buffers.get(name)) for router in routers for name in BUFFERS]
    return [(r, name, each) for r, name, each in found if each is not None and each.itemsize == 4]


FIX = Fix(
    id=ID,
    damage=Damage.LOST_STATE,
    symptom="A pretrained expert bias is rounded to bf16, and tokens change experts",
    example="A bias of 4.01 becomes 4. It should stay 4.01.",
    checkpoints="Existing checkpoints still load, but one that was converted with this bug holds "
    "the rounded bias. Convert it again.",
    affected={"megatron-core": Releases("0.11")},
    requires="num_experts and moe_router_enable_expert_bias and (bf16 or fp16)",
    triggers=[
        When(releases=Releases(fixed_in="0.12")),
        When(only_if="the bias is loaded before the cast, or is copied in as converters do"),
    ],
    check_finds=("layer",),
    targets=[Target(wrap, "megatron.core.transformer.module:Float16Module.__init__(self)")],
    report=f"{MEGATRON_LM}/issues/1482",
    observable=False,
)
