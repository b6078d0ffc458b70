"""Upstream's addresses and module names that several areas need."""

from __future__ import annotations

MEGATRON_LM = "https://github.com/NVIDIA/Megatron-LM"
FINALIZE = "megatron.core.distributed.finalize_model_grads"
GPT_DATASET = "megatron.core.datasets.gpt_dataset"
MTP = "megatron.core.transformer.multi_token_prediction"
OPTIMIZER = "megatron.core.optimizer.optimizer"
DISTRIBUTED_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
OFFLOADED_OPTIMIZER = (
    "megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer"
)
GROUPED_MLP = "megatron.core.transformer.moe.experts:GroupedMLP"
LAYERS = "megatron.core.tensor_parallel.layers"
PARALLEL_STATE = "megatron.core.parallel_state"
ROPE_UTILS = "megatron.core.models.common.embeddings.rope_utils"
SERIALIZATION = "megatron.core.dist_checkpointing.serialization"
SCHEDULES = "megatron.core.pipeline_parallel.schedules"
TE_LAYERS = "megatron.core.extensions.transformer_engine"

NO_LOAD_OPTIM = (
    "--no-load-optim resumes from the weights alone, but also restarts the learning-rate schedule. "
    "To keep the schedule, call opt_param_scheduler.step(increment=args.consumed_train_samples) "
    "after loading."
)


def in_torch_distributed(call: str) -> tuple[str, str]:
    """Both of a function's public names, since other code often wraps just one of them."""
    return f"torch.distributed.distributed_c10d:{call}", f"torch.distributed:{call}"
