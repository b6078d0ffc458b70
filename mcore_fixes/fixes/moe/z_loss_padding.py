"""Under a padding mask, each TP and CP rank averages the z loss over its own real tokens.

A rank with few real tokens then gives each of them more weight. We weight each rank's loss by its
share of the real tokens, but only if it reaches the scaler just as z_loss_func has made it.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix_uncounted
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, replacing_attribute
from ._router import ROUTER, ROUTER_MODULE

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

ID = "z-loss-padding"


def wrap(original: Function) -> Function:
    def apply_z_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        mask = Arguments(("logits", "padding_mask"), args, kwargs).get("padding_mask")
        if mask is None or not _averages_over_a_part(self):
            return original(self, *args, **kwargs)
        module = sys.modules[ROUTER_MODULE]
        compute, scaler, own_means = module.z_loss_func, module.MoEAuxLossAutoScaler, []

        def z_loss_func(*inputs: Any, **options: Any) -> Any:
            loss = compute(*inputs, **options)
            if len(inputs) + len(options) == 3:  # a backport may pass it a group or a count
                own_means.append(loss)
            return loss

        def attach(logits: Tensor, loss: Tensor) -> Any:
            if any(loss is each for each in own_means) and should_fix_uncounted(ID):
                loss = loss * _find_weight(mask, self.tp_cp_group).to(loss.dtype)
            return scaler.apply(logits, loss)

        computing = replacing_attribute(module, "z_loss_func", z_loss_func)
        watched = SimpleNamespace(apply=attach)
        with computing, replacing_attribute(module, "MoEAuxLossAutoScaler", watched):
            return original(self, *args, **kwargs)

    return apply_z_loss


@never_raises(ID)
def _averages_over_a_part(router: Any) -> bool:
    is_split = router.config.sequence_parallel or router.config.context_parallel_size > 1
    return bool(is_split and router.tp_cp_group.size() > 1 and not router.calculate_per_token_loss)


def _find_weight(mask: Tensor, group: ProcessGroup) -> Tensor:
    """Exactly 1 if all ranks have as many real tokens."""
    import torch.distributed as dist

    own = (~mask.bool()).sum()
    total = own.clone()
    dist.all_reduce(total, group=group)
    return own * group.size() / total.clamp(min=1)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Under a padding mask, the z loss weights a token by how much padding its rank has",
    example="Two CP ranks have 3 real tokens and 1. The lone token's gradient is 2 times what it "
    "is on one rank. It should be 1 times.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16")},
    requires="num_experts and moe_z_loss_coeff and not calculate_per_token_loss",
    triggers=[
        When(
            "sequence_parallel or context_parallel_size > 1",
            only_if="the model is given a padding mask",
        )
    ],
    check_finds=("gradient",),
    targets=[Target(wrap, f"{ROUTER}.apply_z_loss(self)", only_if="self.config.moe_z_loss_coeff")],
    observable=False,
)
