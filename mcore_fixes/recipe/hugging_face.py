"""What a Hugging Face `config.json` says of a model, under Megatron-LM's names.

Only of the families listed here do we know that a key which is absent means a feature that is.
"""

from __future__ import annotations

from pathlib import Path

from . import documents
from .settings import NOTHING, Settings, Unreadable

NAME = "config.json"
_PLAIN_FAMILIES = """
deepseek_v2 deepseek_v3 gemma gemma2 gemma3_text glm4 glm4_moe gpt_oss kimi_k2 llama mistral mixtral
qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next
"""
PLAIN_FAMILIES = _PLAIN_FAMILIES.split()
WITHOUT_FEATURES: Settings = {
    "activation_func_clamp_value": None,
    "add_bias_linear": False,
    "attention_output_gate": False,
    "dsa_indexer_loss_coeff": None,
    "gated_delta_net": False,
    "mamba": False,
    "moe_latent_size": None,
    "moe_router_enable_expert_bias": False,
    "moe_router_group_topk": None,
    "mtp_num_layers": None,
    "multi_latent_attention": False,
    "num_experts": None,
    "softmax_type": "vanilla",
    "window_size": None,
}
OF_A_FAMILY: dict[str, Settings] = {
    "glm4_moe": {"moe_router_enable_expert_bias": True},
    "gpt_oss": {"add_bias_linear": True, "softmax_type": "learnable"},
    "deepseek_v3": {"moe_router_enable_expert_bias": True, "multi_latent_attention": True},
    "qwen3_next": {"attention_output_gate": True, "gated_delta_net": True},
}
# transformers gives these families such a feature if the file is silent, or the trainer chooses.
LEFT_OPEN = {
    "deepseek_v2": "num_experts multi_latent_attention moe_router_group_topk",
    "deepseek_v3": "num_experts moe_router_group_topk mtp_num_layers",
    "gemma2": "window_size",
    "gemma3_text": "window_size",
    "glm4_moe": "num_experts moe_router_group_topk mtp_num_layers",
    "gpt_oss": "num_experts window_size activation_func_clamp_value",
    "mistral": "window_size",
    "mixtral": "num_experts",
    "qwen2_moe": "num_experts",
    "qwen3_moe": "num_experts",
    "qwen3_next": "num_experts mtp_num_layers",
}
COUNTS = {
    "num_experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "moe_router_group_topk": ("topk_group",),
    "moe_latent_size": ("moe_latent_size",),
    "num_layers": ("num_hidden_layers",),
}


def read(path: Path) -> Settings:
    file = path / NAME if path.is_dir() else path
    texts = documents.read_file(file)
    if "model_type" not in texts:
        raise Unreadable(f"{file.name} has no model_type, so it is no Hugging Face {NAME}.")
    prefix = "text_config." if any(key.startswith("text_config.") for key in texts) else ""
    written = {key[len(prefix) :]: text for key, text in texts.items() if key.startswith(prefix)}
    config = {
        key: text for key, text in written.items() if text.lower() not in (*NOTHING, "false", "0")
    }
    family = config.get("model_type", "")

    found = dict(WITHOUT_FEATURES) if family in PLAIN_FAMILIES else {}
    left_open = LEFT_OPEN.get(family, "").split()
    if written.get("sliding_window", "").lower() in ("none", "null"):
        left_open = [name for name in left_open if name != "window_size"]
    if config.keys() & {"num_nextn_predict_layers", "mtp_num_hidden_layers"}:
        left_open.append("mtp_num_layers")  # which not every trainer builds
    if config.keys() & {"mlp_bias", "attention_bias"}:
        left_open.append("add_bias_linear")
    if "index_topk" in config:
        left_open.append("dsa_indexer_loss_coeff")
    found = {name: value for name, value in found.items() if name not in left_open}
    has_window = (
        "sliding_window" in config and written.get("use_sliding_window", "").lower() != "false"
    )
    features: Settings = {**_read_features(config), "window_size": has_window and "given"}
    found.update({name: value for name, value in features.items() if value})
    if family in PLAIN_FAMILIES:
        found.update(_read_block(config, family))
    return {**found, **OF_A_FAMILY.get(family, {})}


def _read_features(config: dict[str, str]) -> Settings:
    counts = {
        name: int(config[key])
        for name, keys in COUNTS.items()
        for key in keys
        if config.get(key, "").isdecimal() and len(config[key]) < 10
    }
    has_mrope = any(key.endswith(".mrope_section") for key in config)
    return {
        **counts,
        "activation_func_clamp_value": "swiglu_limit" in config,
        "gated_delta_net": "linear_attention" in config.get("layer_types", ""),
        "mamba": "M" in config.get("hybrid_override_pattern", ""),
        "moe_router_enable_expert_bias": config.get("topk_method") == "noaux_tc",
        "multi_latent_attention": "kv_lora_rank" in config,
        "position_embedding_type": has_mrope and "mrope",
    }


def _read_block(config: dict[str, str], family: str) -> Settings:
    found: Settings = {}
    if family != "gpt_oss":  # whose gate converters treat in several ways
        found["swiglu"] = config.get("hidden_act") == "silu" or not family.startswith("gemma")
    kinds = {
        text for key, text in config.items() if key.startswith("rope_") and key.endswith("type")
    }
    if kinds <= {"default", "llama3", "linear"} and family != "gpt_oss":
        found["position_embedding_type"] = "rope"
    return found
