"""The settings that triggers ask about, under Megatron-LM's names and with its defaults."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Callable, NamedTuple

from ..fix import Releases
from ..triggers import Settings as Settings

FORMS = (
    "audit reads a job's log, a checkpoint folder, a trainer's YAML or JSON, a launch script, or "
    "a command's flags after `--`."
)
NOTHING = ("none", "null", "~", "", "[]")
TRUE = ("true", "yes", "on", "1")
FALSE = ("false", "no", "off", "0", *NOTHING)


class Unreadable(Exception):
    """Says why, and what to do."""


def parse_bool(text: str) -> bool:
    if text.lower() in TRUE:
        return True
    if text.lower() in FALSE:
        return False
    raise ValueError(text)


def parse_size(text: str) -> int:
    size = parse_count(text)
    if size is None or size < 1:
        raise ValueError(text)
    return size


def parse_count(text: str) -> int | None:
    return None if text.lower() in NOTHING else int(re.sub(r"\.0$", "", text))


def parse_coefficient(text: str) -> float | None:
    """The greatest, if there are several."""
    return None if text.lower() in NOTHING else max(map(float, _items(text)))


def parse_text(text: str) -> str | None:
    return None if text.lower() in NOTHING else text


def parse_recomputed(text: str) -> str | None:
    """Of the modules that are recomputed, only the MLP matters."""
    return parse_text(" ".join(_items(text))) and ("mlp" if "mlp" in _items(text) else "others")


def parse_precision(text: str) -> str:
    """Of words such as `bf16-mixed`, `torch.float16` and `32`."""
    for precision, pattern in [("bf16", "bf16|bfloat16"), ("fp16", "16"), ("fp32", "32")]:
        if re.search(pattern, text):
            return precision
    raise ValueError(text)


@dataclass(frozen=True)
class Choices:
    """Parses one or more of the known words."""

    known: str

    def __call__(self, text: str) -> str | None:
        if text.lower() in NOTHING:
            return None
        found = _items(text)
        if not set(found) <= set(self.known.split()):
            raise ValueError(text)
        return None if found in ([], ["none"]) else " ".join(found)


def _items(text: str) -> list[str]:
    return re.findall(r"""[^\s,'"\[\]()]+""", text)


class Setting(NamedTuple):
    parse: Callable[[str], object]
    default: object = None
    negated_by: str = ""  # its flag, if it is on by default


_OFF = """
allow_ambiguous_pad_tokens bf16 calculate_per_token_loss cross_entropy_loss_fusion
defer_embedding_wgrad_compute dist_ckpt_optim_fully_reshardable eod_mask_loss fake_process_group
finetune fp16 moe_grouped_gemm moe_router_enable_expert_bias multi_latent_attention no_load_optim
overlap_grad_reduce override_opt_param_scheduler reset_attention_mask
reset_position_ids sequence_parallel use_checkpoint_opt_param_scheduler use_distributed_optimizer
use_cpu_initialization use_megatron_fsdp variable_seq_lengths async_save optimizer_cpu_offload
rotary_interleaved swiglu use_persistent_ckpt_worker use_precision_aware_optimizer
moe_shared_expert_overlap moe_layer_recompute recompute_activations is_hybrid_model
use_rotary_position_embeddings use_torch_fsdp2 attention_output_gate moe_router_fusion qk_clip
overlap_moe_expert_parallel_comm init_model_with_meta_device overlap_cpu_optimizer_d2h_h2d
"""
_BALANCING = "aux_loss seq_aux_loss global_aux_loss sinkhorn quantile_balancing none"
_POSITIONS = "learned_absolute rope yarn mrope relative alibi none"
_WITH_DEFAULT = {
    **dict.fromkeys(_OFF.split(), Setting(parse_bool, False)),
    "add_bias_linear": Setting(parse_bool, True, "--disable-bias-linear"),
    "bias_dropout_fusion": Setting(parse_bool, True, "--no-bias-dropout-fusion"),
    "overlap_p2p_comm": Setting(parse_bool, True, "--no-overlap-p2p-communication"),
    "perform_initialization": Setting(parse_bool, True, "--no-initialization"),
    "apply_rope_fusion": Setting(parse_bool, True, "--no-rope-fusion"),
    "bias_swiglu_fusion": Setting(parse_bool, True, "--no-bias-swiglu-fusion"),
    "masked_softmax_fusion": Setting(parse_bool, True, "--no-masked-softmax-fusion"),
    "gradient_accumulation_fusion": Setting(parse_bool, True, "--no-gradient-accumulation-fusion"),
    "mlp_chunks_for_training": Setting(parse_size, 1),
    "moe_expert_capacity_factor": Setting(parse_coefficient),
    "dsa_indexer_loss_coeff": Setting(parse_coefficient),
    "optimizer": Setting(Choices("adam sgd lion soap muon dist_muon adaptive_muon"), "adam"),
    "moe_router_bias_update_rate": Setting(parse_coefficient, 1e-3),
    "recompute_modules": Setting(parse_recomputed),
    "experimental_attention_variant": Setting(parse_text),
    "hybrid_layer_pattern": Setting(parse_text),
    "hybrid_override_pattern": Setting(parse_text),
    "pipeline_model_parallel_layout": Setting(parse_text),
    "spec": Setting(parse_text),
    "num_layers": Setting(parse_count),
    "num_layers_per_virtual_pipeline_stage": Setting(parse_count),
    "activation_func_clamp_value": Setting(parse_coefficient),
    "optimizer_offload_fraction": Setting(parse_coefficient, 1.0),
    "position_embedding_type": Setting(Choices(_POSITIONS), "learned_absolute"),
    "window_size": Setting(parse_text),
    "tensor_model_parallel_size": Setting(parse_size, 1),
    "pipeline_model_parallel_size": Setting(parse_size, 1),
    "context_parallel_size": Setting(parse_size, 1),
    "expert_model_parallel_size": Setting(parse_size, 1),
    "expert_tensor_parallel_size": Setting(parse_count),
    "virtual_pipeline_model_parallel_size": Setting(parse_count),
    "moe_router_group_topk": Setting(parse_count),
    "moe_latent_size": Setting(parse_count),
    "num_experts": Setting(parse_count),
    "mtp_num_layers": Setting(parse_count),
    "moe_aux_loss_coeff": Setting(parse_coefficient),
    "moe_z_loss_coeff": Setting(parse_coefficient),
    "decoupled_lr": Setting(parse_coefficient),
    "load": Setting(parse_text),
    "save": Setting(parse_text),
    "high_priority_stream_groups": Setting(parse_text),
    "nccl_communicator_config_path": Setting(parse_text),
    "ckpt_format": Setting(Choices("torch torch_dist zarr torch_dcp fsdp_dtensor"), "torch_dist"),
    "cross_entropy_fusion_impl": Setting(Choices("native te liger linear"), "native"),
    "moe_router_load_balancing_type": Setting(Choices(_BALANCING), "aux_loss"),
    "recompute_granularity": Setting(Choices("full selective")),
    "softmax_type": Setting(Choices("vanilla off-by-one learnable"), "vanilla"),
    "transformer_impl": Setting(
        Choices("local transformer_engine inference_optimized"), "transformer_engine"
    ),
}
DEFAULTS = {name: each.default for name, each in _WITH_DEFAULT.items()}
_LATER_DEFAULTS = {"moe_grouped_gemm": (Releases("0.21"), True)}
KNOWN = {
    **_WITH_DEFAULT,
    # These have no default that all releases share.
    "micro_batch_size": Setting(parse_size),
    "data_parallel_sharding_strategy": Setting(
        Choices("no_shard optim optim_grads optim_grads_params")
    ),
    "moe_use_legacy_grouped_gemm": Setting(parse_bool),
    # No flag of Megatron-LM's gives these.
    "batch_p2p_comm": Setting(parse_bool),
    "data_parallel_size": Setting(parse_size),
    "gated_delta_net": Setting(parse_bool),
    "mamba": Setting(parse_bool),
    "megatron_bridge": Setting(parse_bool),
    "nemo_1": Setting(parse_bool),
    "peft": Setting(parse_bool),
    # Others are derived from these.
    "activation_func": Setting(parse_text),
    "colocated": Setting(parse_bool),
    "gated_linear_unit": Setting(parse_bool),
    "nnodes": Setting(parse_size),
    "nproc_per_node": Setting(parse_size),
    "precision": Setting(parse_precision),
    "world_size": Setting(parse_size),
}


def in_release(defaults: Settings, release: str | None) -> Settings:
    """Those of Megatron's defaults, as that release of megatron-core has them."""
    changed = {
        name: value
        for name, (releases, value) in _LATER_DEFAULTS.items()
        if name in defaults and release and releases.include(release)
    }
    return {**defaults, **changed}
