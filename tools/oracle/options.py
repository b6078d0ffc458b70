"""The options that oracle cases are made of. A case is named by its options, joined with `+`."""

from __future__ import annotations

from typing import Mapping

from .case import Case

_MOE = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.5, "add_bias_linear": False}
_FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
_TE = {"transformer_impl": "transformer_engine"}
OPTIONS: dict[str, Mapping[str, object]] = {
    "te": _TE,
    "bf16": {"bf16": True, "grad_reduce_in_fp32": True},
    "tf32": {**_TE, "tf32": True},
    "vs-local": {**_TE, "against_local": True},
    "tp": {"tensor_model_parallel_size": 2},
    "sp": {"tensor_model_parallel_size": 2, "sequence_parallel": True},
    "pp": {"pipeline_model_parallel_size": 2},
    "vpp": {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2},
    "dp": {"data_parallel_size": 2},
    "cp": {"context_parallel_size": 2},
    "cp-a2a": {"context_parallel_size": 2, "cp_comm_type": "a2a"},
    "cp-gather": {"context_parallel_size": 2, "cp_comm_type": "all_gather"},
    "moe": _MOE,
    "grouped": {**_TE, **_MOE, "moe_grouped_gemm": True},
    "ep": {**_MOE, "expert_model_parallel_size": 2},
    "etp1": {**_MOE, "expert_tensor_parallel_size": 1},
    "etp2": {**_MOE, "expert_tensor_parallel_size": 2},
    "alltoall": {**_MOE, "moe_token_dispatcher_type": "alltoall"},
    "z-loss": {**_MOE, "moe_z_loss_coeff": 0.1},
    "seq-aux": {**_MOE, "moe_router_load_balancing_type": "seq_aux_loss"},
    "global-aux": {**_MOE, "moe_router_load_balancing_type": "global_aux_loss"},
    "expert-bias": {
        **_MOE,
        "moe_router_enable_expert_bias": True,
        "moe_router_score_function": "sigmoid",
    },
    "shared-expert": {**_MOE, "moe_shared_expert_intermediate_size": 8},
    "biases": {"add_bias_linear": True},  # after the above, which turn them off
    "swiglu": {"gated_linear_unit": True},
    "rmsnorm": {"normalization": "RMSNorm"},
    "zero-centered": {**_TE, "layernorm_zero_centered_gamma": True},
    "fused-wgrad": {"gradient_accumulation_fusion": True},
    "gqa": {"num_query_groups": 2},
    "qk-norm": {"qk_layernorm": True},
    "untied": {"untie_embeddings_and_output_weights": True},
    "mla": {
        "multi_latent_attention": True,
        "rope_type": "rope",
        **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 8),
        **dict.fromkeys(["qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"], 8),
    },
    "mtp": {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.5},
    "recompute": _FULL,
    "selective": {"recompute_granularity": "selective"},
    "overlap-grad": {"overlap_grad_reduce": True, "bucket_size": 1000},
    "overlap-p2p": {
        "pipeline_model_parallel_size": 2,
        "virtual_pipeline_model_parallel_size": 2,
        "overlap_p2p_comm": True,
        "batch_p2p_comm": False,
        "deallocate_pipeline_outputs": True,
    },
    "dist-opt": {"use_distributed_optimizer": True},
    "overlap-param": dict.fromkeys(
        ["use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"], True
    ),
    "per-token": {"calculate_per_token_loss": True},
    "uneven": {"uneven_masks": True},
    "empty": {"empty_masks": True},
    "no-init": {"perform_initialization": False},
    "frozen": {"freeze_embeddings": True},
    "sinks": {"softmax_type": "learnable"},
    "defer": {
        "pipeline_model_parallel_size": 2,
        "defer_embedding_wgrad_compute": True,
        "gradient_accumulation_fusion": True,
    },
    "defer-limit": {"wgrad_deferral_limit": 2},
    "resume": {"resume_after": 2},
    "reshard": {"resume_after": 2, "resume_in_another_layout": True},
}


def case_of(name: str) -> Case:
    chosen = set(name.split("+")) - {""}
    if chosen - OPTIONS.keys():
        raise KeyError(f"{name} has options other than {', '.join(OPTIONS)}")
    case = Case()
    for option, settings in OPTIONS.items():
        if option in chosen:
            case = case.with_(**settings)
    return case
