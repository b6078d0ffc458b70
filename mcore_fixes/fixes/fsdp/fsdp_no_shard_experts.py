"""Under Megatron-FSDP's `no_shard`, the gradient norm of an MoE model differs between the ranks.

One optimizer has the dense parameters and the experts, which have other replicas. No group short of
all ranks holds each gradient once. We sum over all ranks, and count only each first replica.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix, warn_skipped
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, parameter_names

ID = "fsdp-no-shard-experts"
OPTIMIZER = "megatron.core.optimizer"
IS_A_COPY = "_mcore_fixes_is_a_further_replica"  # an attribute of a parameter
MESSAGE = (
    "Under no_shard, the gradient norm would leave out some experts, or count them twice. The fix "
    "counts each gradient once."
)
OTHER_GROUP = (
    "Under no_shard, the gradient norm may leave out some experts, or count them twice. It is "
    "summed over a group that the fix does not know. Use another sharding strategy."
)


def wrap(original: Function) -> Function:
    names = parameter_names(original)

    def get_megatron_optimizer(*args: Any, **kwargs: Any) -> Any:
        optimizer = original(*args, **kwargs)
        _count_once(optimizer, Arguments(names, args, kwargs).get("pg_collection"))
        return optimizer

    return get_megatron_optimizer


@never_raises(ID)
def _count_once(optimizer: Any, pg_collection: Any) -> None:
    import torch.distributed as dist

    from megatron.core import parallel_state

    for part in filter(_has_unlike_replicas, getattr(optimizer, "chained_optimizers", [optimizer])):
        buffers = [chunk.param_and_grad_buffer for chunk in part.model_chunks]
        everyone = getattr(pg_collection, "intra_dist_opt", None)
        everyone = everyone or parallel_state.get_intra_distributed_optimizer_instance_group()
        size = dist.get_world_size(part.get_grad_stats_parallel_group())
        if everyone.size() not in (size, size * buffers[0].dist_index.get_fsdp_group().size()):
            warn_skipped(ID, OTHER_GROUP)
            continue
        copies = [each for buffer in buffers for each in _list_copies(buffer)]
        if (copies or size < everyone.size()) and should_fix(ID, MESSAGE):
            if size < everyone.size():  # which all ranks decide alike
                part.grad_stats_parallel_group = everyone
            for parameter in copies:
                parameter.shared = True  # as the second copy of a tied embedding is
                setattr(parameter, IS_A_COPY, True)


def _has_unlike_replicas(optimizer: Any) -> bool:
    """All ranks give the same answer, also those of a stage without experts."""
    config: Any = getattr(optimizer, "ddp_config", None)
    if not getattr(config, "use_megatron_fsdp", False):
        return False
    chunk = optimizer.model_chunks[0]
    if config.data_parallel_sharding_strategy != "no_shard" or not chunk.config.num_moe_experts:
        return False
    if not hasattr(chunk, "param_and_grad_buffer"):  # version 2 has another optimizer
        return False
    find_group = chunk.param_and_grad_buffer.dist_index.get_fsdp_group
    return bool(find_group().size() != find_group(is_expert_parallel=True).size())


def _list_copies(buffer: Any) -> list[Any]:
    """The optimizer's parameters that count here, though another rank has their first replica."""
    copies = []
    for _, parameter in buffer.optimizer_named_parameters:
        bucket = buffer.parameter_groups[buffer.param_to_param_group[parameter.orig_param]]
        group = buffer.dist_index.get_fsdp_group(is_expert_parallel=bucket.is_expert_param)
        if group.rank() > 0 and not getattr(parameter, "shared", False):
            copies.append(parameter)
    return copies


def wrap_count_zeros(original: Function) -> Function:
    """It counts all of Megatron-FSDP's parameters, whether they are shared or not."""

    def count_zeros_fp32(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(parameters, list) and parameters and hasattr(parameters[0], "orig_param"):
            parameters = [each for each in parameters if not hasattr(each, IS_A_COPY)]
        return original(parameters, *args, **kwargs)

    return count_zeros_fp32


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Under Megatron-FSDP's no_shard, the ranks of an MoE model clip by different norms",
    example="At EP=2, with gradients 3 and 4 in the experts and 12 in a dense weight, the first "
    "rank's norm is 12.369 from 0.18. It should be 13.",
    checkpoints="Existing checkpoints still load, but hold weights trained with wrong clipping. "
    "The ranks clipped differently, so their replicas drifted apart.",
    affected={"megatron-core": Releases("0.16")},
    triggers=[
        When(
            "use_megatron_fsdp and data_parallel_sharding_strategy == 'no_shard' and num_experts "
            "and expert_model_parallel_size * expert_tensor_parallel_size != "
            "tensor_model_parallel_size"
        )
    ],
    check_finds=("norm",),
    targets=[
        Target(wrap, f"{OPTIMIZER}:get_megatron_optimizer(config)"),
        Target(wrap_count_zeros, f"{OPTIMIZER}.clip_grads:count_zeros_fp32(parameters)"),
    ],
)
