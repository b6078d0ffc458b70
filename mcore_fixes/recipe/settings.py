"""The settings that triggers ask about, under Megatron-LM's names and with its defaults."""

from __future__ import annotations

import re
from typing import Any, Callable, Dict, NamedTuple

Settings = Dict[str, Any]  # one that the input lacks, or that we do not understand, is not in it

FORMS = (
    "audit reads a log with Megatron-LM's block of arguments, YAML from Megatron-Bridge or NeMo, "
    "a checkpoint folder, or Megatron-LM's flags after `--`."
)
NOTHING = ("none", "null", "~", "", "[]")


class Unreadable(Exception):
    """Says why, and what to do."""


def truth(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0", *NOTHING):
        raise ValueError(text)
    return text.lower() in ("true", "yes", "on", "1")


def size(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def count(text: str) -> int | None:
    return None if text.lower() in NOTHING else int(text)


def coefficient(text: str) -> float | None:
    """The greatest, if there are several."""
    return None if text.lower() in NOTHING else max(map(float, _items(text)))


def anything(text: str) -> str | None:
    if "${" in text or text == "???":  # left for OmegaConf to fill in
        raise ValueError(text)
    return None if text.lower() in NOTHING else text


def words(known: str) -> Callable[[str], str | None]:
    def choice(text: str) -> str | None:
        found = [] if text.lower() in NOTHING else _items(text)
        if not set(found) <= set(known.split()):
            raise ValueError(text)
        return " ".join(found) or None

    return choice


def _items(text: str) -> list[str]:
    return re.findall(r"""[^\s,'"\[\]()]+""", text)


class Setting(NamedTuple):
    parse: Callable[[str], Any]
    default: Any = None
    negated_by: str = ""  # its flag, if it is on by default


_OFF = """
allow_ambiguous_pad_tokens bf16 calculate_per_token_loss cross_entropy_loss_fusion
defer_embedding_wgrad_compute dist_ckpt_optim_fully_reshardable eod_mask_loss fake_process_group
finetune fp16 moe_grouped_gemm moe_router_enable_expert_bias multi_latent_attention no_load_optim
overlap_grad_reduce override_opt_param_scheduler qk_layernorm reset_attention_mask
reset_position_ids sequence_parallel use_checkpoint_opt_param_scheduler use_distributed_optimizer
use_megatron_fsdp variable_seq_lengths
"""
_BALANCING = "aux_loss seq_aux_loss global_aux_loss sinkhorn quantile_balancing none"
KNOWN = {
    **dict.fromkeys(_OFF.split(), Setting(truth, False)),
    "add_bias_linear": Setting(truth, True, "--disable-bias-linear"),
    "bias_dropout_fusion": Setting(truth, True, "--no-bias-dropout-fusion"),
    "overlap_p2p_comm": Setting(truth, True, "--no-overlap-p2p-communication"),
    "perform_initialization": Setting(truth, True, "--no-initialization"),
    "batch_p2p_comm": Setting(truth),
    "tensor_model_parallel_size": Setting(size, 1),
    "pipeline_model_parallel_size": Setting(size, 1),
    "context_parallel_size": Setting(size, 1),
    "expert_model_parallel_size": Setting(size, 1),
    "data_parallel_size": Setting(size),
    "micro_batch_size": Setting(size),
    "expert_tensor_parallel_size": Setting(count),
    "virtual_pipeline_model_parallel_size": Setting(count),
    "num_experts": Setting(count),
    "mtp_num_layers": Setting(count),
    "moe_aux_loss_coeff": Setting(coefficient),
    "moe_z_loss_coeff": Setting(coefficient),
    "decoupled_lr": Setting(coefficient),
    "load": Setting(anything),
    "save": Setting(anything),
    "high_priority_stream_groups": Setting(anything),
    "nccl_communicator_config_path": Setting(anything),
    "ckpt_format": Setting(words("torch torch_dist zarr torch_dcp fsdp_dtensor"), "torch_dist"),
    "cross_entropy_fusion_impl": Setting(words("native te liger linear"), "native"),
    "data_parallel_sharding_strategy": Setting(
        words("no_shard optim optim_grads optim_grads_params")
    ),
    "moe_router_load_balancing_type": Setting(words(_BALANCING), "aux_loss"),
    "recompute_granularity": Setting(words("full selective")),
    "softmax_type": Setting(words("vanilla off-by-one learnable"), "vanilla"),
    "transformer_impl": Setting(
        words("local transformer_engine inference_optimized"), "transformer_engine"
    ),
}
# No flag gives these, or it has no default that all releases share.
WITHOUT_DEFAULT = (
    "batch_p2p_comm",
    "data_parallel_size",
    "micro_batch_size",
    "data_parallel_sharding_strategy",
)
DEFAULTS = {name: each.default for name, each in KNOWN.items() if name not in WITHOUT_DEFAULT}


def understood(texts: dict[str, str]) -> Settings:
    found = {}
    for name in sorted(texts.keys() & KNOWN.keys()):
        try:
            found[name] = KNOWN[name].parse(texts[name].strip())
        except ValueError:
            continue  # so that the verdict depends on it
    return found


def completed(given: Settings) -> Settings:
    """With what Megatron works out from the others."""
    found = dict(given)
    tp = found.get("tensor_model_parallel_size")
    if "expert_tensor_parallel_size" in found and not found["expert_tensor_parallel_size"]:
        del found["expert_tensor_parallel_size"]
        found.update({"expert_tensor_parallel_size": tp} if tp else {})
    if tp == 1:
        found["sequence_parallel"] = False
    if found.get("virtual_pipeline_model_parallel_size") == 1:
        found["virtual_pipeline_model_parallel_size"] = None
    if "overlap_p2p_comm" in found:
        found.setdefault("batch_p2p_comm", not found["overlap_p2p_comm"])
    return found


def of_arguments(texts: dict[str, str]) -> Settings:
    """Of Megatron-LM's own arguments, as a log or a checkpoint has them."""
    found = understood(texts)
    if not found:
        raise Unreadable(f"its arguments hold none of Megatron-LM's settings. {FORMS}")
    return completed(found)
