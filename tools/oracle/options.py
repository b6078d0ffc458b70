"""The options that oracle cases are made of. A case is named by its options, joined with `+`."""

from __future__ import annotations

from typing import Mapping

from .case import Case

_MOE = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.5, "add_bias_linear": False}
_FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
_TE = {"transformer_impl": "transformer_engine"}
PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
TO_BE_TRAINED = "a file that is yet to be written"
_LIKE_LLAMA = {
    "gated_linear_unit": True,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "lr": 1e-4,
    "adam_eps": 1e-8,
    "clip_grad": 1.0,
}
_MEGATRON_FSDP = {"fsdp": "megatron", "use_megatron_fsdp": True, "use_distributed_optimizer": True}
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
    "all-experts": {**_MOE, "moe_router_topk": 4},  # so that rounding reroutes no token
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
    "shared-prompt": {"has_shared_prompt": True},
    "no-init": {"perform_initialization": False},
    "frozen": {"freeze_embeddings": True},
    "sinks": {"softmax_type": "learnable"},
    "defer": {
        "pipeline_model_parallel_size": 2,
        "defer_embedding_wgrad_compute": True,
        "gradient_accumulation_fusion": True,
    },
    "defer-limit": {"wgrad_deferral_limit": 2},
    "resume": {"resumes": True},
    "reshard": {"resumes": True, "resume_in_another_layout": True},
    "packed": {**_TE, "is_packed": True, "micro_batch_size": 1},
    "hybrid": {
        **_TE,
        "experimental_attention_variant": "gated_delta_net",
        "linear_attention_freq": 2,
        "deterministic_mode": True,
        "gated_linear_unit": True,
        "normalization": "RMSNorm",
        "add_bias_linear": False,
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4),
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    },
    "learned-positions": {"position_embedding_type": "learned_absolute"},
    "usual-adam": {"lr": 3e-4, "adam_eps": 1e-8, "clip_grad": 1.0},
    # The sweep draws none of the rest.
    "pretrained": {
        **_LIKE_LLAMA,
        "is_pretrained": True,
        "num_layers": 30,
        "hidden_size": 576,
        "ffn_hidden_size": 1536,
        "num_attention_heads": 9,
        "num_query_groups": 3,
        "kv_channels": 64,
        "vocab_size": 49152,
        "rotary_base": 100_000,
        "seq_length": 96,
        "num_microbatches": 1,
    },
    "many-rows": {"micro_batch_size": 8},
    "six-layers": {"num_layers": 6},
    "trained": {
        **_LIKE_LLAMA,
        "trained_in": TO_BE_TRAINED,
        "hidden_size": 64,
        "ffn_hidden_size": 64,
        "kv_channels": 16,
        "vocab_size": 128,
        "seq_length": 64,
        "moe_aux_loss_coeff": 0.01,
        "init_method_std": 0.1,
    },
    "fsdp": {**_MEGATRON_FSDP, "data_parallel_sharding_strategy": "optim_grads_params"},
    "zero1": {**_MEGATRON_FSDP, "data_parallel_sharding_strategy": "optim"},
    "no-shard": {**_MEGATRON_FSDP, "data_parallel_sharding_strategy": "no_shard"},
    "padding-mask": {"padding": (0, 3), "has_padding_mask": True},
    "muon": {"optimizer": "muon", "muon_tp_mode": "duplicated", "lr": 0.01},
    "fsdp2": {"fsdp": "torch", "untie_embeddings_and_output_weights": True},
    "fp16": {"fp16": True, "initial_loss_scale": 2.0**10},
    "frozen-weights": {"freeze_linear_weights": True},
    "offload": {
        "use_distributed_optimizer": True,
        "optimizer_cpu_offload": True,
        "optimizer_offload_fraction": 0.5,
    },
    "precision-aware": {"use_precision_aware_optimizer": True},
    "fine-tune": {"loads_weights_late": True},
    "smoothing": {"label_smoothing": True},
    "gathered": {"gathers_logits": True},
    "view": {"reduces_a_view": True},
    "te-loss": {**_TE, "cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"},
    "times-1.1": {"planted_scale": 1.1},
    "times-1.25": {"planted_scale": 1.25},
    "dropped-all-reduce": {"drops_all_reduce": True},
}
# The options that can end in a size.
SIZED = {
    **dict.fromkeys(["tp", "sp"], "tensor_model_parallel_size"),
    **dict.fromkeys(["pp", "vpp"], "pipeline_model_parallel_size"),
    **dict.fromkeys(["cp", "cp-a2a", "cp-gather"], "context_parallel_size"),
    "dp": "data_parallel_size",
    "ep": "expert_model_parallel_size",
}


def case_of(name: str) -> Case:
    """Beyond OPTIONS: `tp3` for a size other than 2, `off:ID`, `bug:NAME` and `seed:N`."""
    words = set(name.split("+")) - {""}
    fixes_off = tuple(word[len("off:") :] for word in words if word.startswith("off:"))
    seeds = [int(word[len("seed:") :]) for word in words if word.startswith("seed:")]
    sizes = {}
    for word in (each for each in words if ":" not in each):
        if word not in OPTIONS and word[:-1] in SIZED and word[-1] in "34":
            sizes[word[:-1]] = int(word[-1])
        elif word in OPTIONS:
            sizes[word] = 2
        else:
            raise KeyError(f"{word} is none of {', '.join(OPTIONS)}")
    bugs = [word[len("bug:") :] for word in words if word.startswith("bug:")]
    case = Case(fixes_off=fixes_off, seed=max(seeds, default=0), bug=max(bugs, default=""))
    for option, settings in OPTIONS.items():
        if option in sizes:
            case = case.with_(**settings)
    for option, size in sizes.items():
        if size > 2:
            case = case.with_(**{SIZED[option]: size})
    is_too_small = max(sizes.values(), default=2) > 2 and not case.is_pretrained
    return _enlarged(case, sizes) if is_too_small else case


def _enlarged(case: Case, sizes: dict[str, int]) -> Case:
    """With dimensions that 3 and 4 divide."""
    larger = {
        "num_moe_experts": 12,
        "moe_shared_expert_intermediate_size": 12,
        "num_query_groups": 4 if 4 in sizes.values() else 6,
        "q_lora_rank": 12,
        "kv_lora_rank": 16,
        "linear_num_key_heads": 12,
        "linear_num_value_heads": 12,
    }
    stages = case.config.get("pipeline_model_parallel_size", 1)
    stages *= case.config.get("virtual_pipeline_model_parallel_size", 1)
    return case.with_(
        **{name: value for name, value in larger.items() if name in case.config},
        hidden_size=24,
        ffn_hidden_size=24,
        num_attention_heads=12,
        num_layers=max(stages, 2),
        vocab_size=48,
        seq_length=24,
        micro_batch_size=1,
        num_microbatches=6 if 3 in sizes.values() else 4,
    )
