"""A case is data: fields of Megatron's configurations, and a few of its training arguments."""

from __future__ import annotations

from typing import Any, Dict

Case = Dict[str, Any]

# Large coefficients, active clipping and a large eps, so that a wrong gradient moves the weights
# and rounding does not.
DEFAULTS: Case = {
    "num_layers": 4,
    "hidden_size": 16,
    "ffn_hidden_size": 16,
    "num_attention_heads": 4,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "use_cpu_initialization": True,
    "lr": 0.05,
    "adam_eps": 1e-2,
    "clip_grad": 0.1,
}
# Named as Megatron-LM's arguments, where it has one.
ARGUMENTS: Case = {
    "data_parallel_size": 1,
    "micro_batch_size": 2,
    "num_microbatches": 4,  # on each data-parallel rank
    "seq_length": 8,
    "vocab_size": 32,
    "position_embedding_type": "rope",
    "untie_embeddings_and_output_weights": False,
    "uneven_masks": False,
    "empty_masks": False,  # nothing of one micro batch counts, nor the middle half of another
    "freeze_embeddings": False,
    "resume_after": None,  # the step after which to save, build anew and load
    "resume_in_another_layout": False,
}
SIZES = [f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "context", "data")]
# These must not change the mathematics, so the reference does without them.
LAYOUT = {
    *SIZES,
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "sequence_parallel",
    "recompute_granularity",
    "recompute_method",
    "recompute_num_layers",
    "recompute_modules",
    "overlap_grad_reduce",
    "overlap_param_gather",
    "overlap_p2p_comm",
    "batch_p2p_comm",
    "bucket_size",
    "deallocate_pipeline_outputs",
    "variable_seq_lengths",
    "use_distributed_optimizer",
    "moe_token_dispatcher_type",
    "cross_entropy_loss_fusion",
    "perform_initialization",
    "defer_embedding_wgrad_compute",
    "wgrad_deferral_limit",
    "gradient_accumulation_fusion",
    "resume_after",
    "resume_in_another_layout",
}


def setting(case: Case, name: str) -> Any:
    return {**DEFAULTS, **ARGUMENTS, **case}.get(name)


def world_size(case: Case) -> int:
    size = 1
    for name in SIZES:
        size *= case.get(name, 1)
    return size


def reference_of(case: Case) -> Case:
    """One rank that takes the same sequences in the same micro batches."""
    reference = {name: value for name, value in case.items() if name not in LAYOUT}
    # The global balancing loss is defined on the micro batches of all replicas together.
    is_global = "global_aux_loss" in case.get("moe_router_load_balancing_type", "")
    grows = "micro_batch_size" if is_global else "num_microbatches"
    return {**reference, grows: setting(case, grows) * setting(case, "data_parallel_size")}


def resumed_as(case: Case) -> Case:
    """In another layout, one kind of model parallelism gives its ranks to DP, or DP its to TP."""
    if not setting(case, "resume_in_another_layout"):
        return case
    replicas, count = setting(case, "data_parallel_size"), setting(case, "num_microbatches")
    kind = next((name for name in SIZES[:-1] if case.get(name, 1) > 1), None)
    if kind is None:
        more = {"tensor_model_parallel_size": replicas, "sequence_parallel": replicas > 1}
        return {**case, **more, "data_parallel_size": 1, "num_microbatches": count * replicas}
    kept = {name: value for name, value in case.items() if name not in (kind, *_NEEDING[kind])}
    size = case[kind]
    return {**kept, "data_parallel_size": replicas * size, "num_microbatches": count // size}


_NEEDING = {
    "tensor_model_parallel_size": ["sequence_parallel"],
    "pipeline_model_parallel_size": [
        "virtual_pipeline_model_parallel_size",
        "overlap_p2p_comm",
        "defer_embedding_wgrad_compute",
    ],
    "context_parallel_size": [],
}


def as_arguments(case: Case) -> Case:
    """The case under Megatron-LM's names, for the fixes' triggers."""
    resumes = setting(case, "resume_after") is not None
    return {
        **{name: setting(case, name) for name in ARGUMENTS},
        "transformer_impl": "local",
        "batch_p2p_comm": True,
        **case,
        "num_experts": case.get("num_moe_experts"),
        "dist_ckpt_optim_fully_reshardable": setting(case, "resume_in_another_layout"),
        **dict.fromkeys(["save", "load"], resumes),
    }
