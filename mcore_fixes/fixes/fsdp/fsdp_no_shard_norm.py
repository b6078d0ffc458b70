"""Under Megatron-FSDP's `no_shard`, the gradient norm is too large by the root of the DP size.

Every rank has the whole gradient, and the norm is still summed over DP. We sum it over the
model-parallel group alone.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, parameter_names
from .._upstream import MEGATRON_LM

ID = "fsdp-no-shard-norm"
MESSAGE = (
    "Under no_shard, the gradient norm would count every data-parallel rank's copy. The fix counts "
    "one."
)


def wrap(original: Function) -> Function:
    names = parameter_names(original)

    def build_optimizer(*args: Any, **kwargs: Any) -> Any:
        optimizer = original(*args, **kwargs)
        group = Arguments(names, args, kwargs).get("model_parallel_group")
        if _counts_copies(optimizer, group) and should_fix(ID, MESSAGE):
            optimizer.grad_stats_parallel_group = group
        return optimizer

    return build_optimizer


@never_raises(ID)
def _counts_copies(optimizer: Any, model_parallel_group: Any) -> bool:
    import torch.distributed as dist

    config = getattr(optimizer, "ddp_config", None)
    if not getattr(config, "use_megatron_fsdp", False):
        return False
    size = dist.get_world_size(optimizer.get_grad_stats_parallel_group())
    is_whole = optimizer.ddp_config.data_parallel_sharding_strategy == "no_shard"
    return bool(is_whole and size > model_parallel_group.size())


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Under Megatron-FSDP's no_shard, the gradient norm is too large, so clipping is wrong",
    example="Both ranks have the gradient 3, 4, and the norm is 7.071. It should be 5.",
    checkpoints="Existing checkpoints still load, but hold weights that were trained with too "
    "much clipping.",
    affected={"megatron-core": Releases("0.14", fixed_in="0.18")},
    triggers=[
        When(
            "use_megatron_fsdp and data_parallel_sharding_strategy == 'no_shard' and "
            "data_parallel_size * context_parallel_size > 1"
        )
    ],
    needs=("fsdp-no-shard-experts",),
    check_finds=("norm",),
    targets=[
        Target(
            wrap, "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups(config)"
        )
    ],
    report=f"{MEGATRON_LM}/issues/3754",
)
