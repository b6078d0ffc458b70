"""Small Hugging Face models, with random weights under which a layer keeps its input's size."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from . import PRETRAINED, Case

SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "pad_token_id": None,
}
EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 32,
}
GROUPED = {
    **EXPERTS,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {**EXPERTS, "num_experts": 16, "norm_topk_prob": True},
    "deepseek_v3": {**LATENT, **GROUPED},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 48, "query_pre_attn_scalar": 32},
    "gpt_oss": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 48,
        "intermediate_size": 64,
    },
    "olmoe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "num_key_value_heads": 4,
    },
    "glm4_moe": GROUPED,
    "glm4_moe_lite": {**LATENT, **GROUPED},
    "mistral": {"sliding_window": 48},
    "exaone4": {"sliding_window": 48},
    "exaone_moe": {**EXPERTS, "num_experts": 16, "sliding_window": 48, "first_k_dense_replace": 1},
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
    "gemma4_text": {
        "vocab_size_per_layer_input": 512,
        "hidden_size_per_layer_input": 16,
        "sliding_window": 48,
    },
    "hy_v3": {**EXPERTS, "num_experts": 16},
}


def save(case: Case, folder: str) -> None:
    if case.family == "pretrained":  # with other settings, such as fewer layers
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, **case.original)
        model.save_pretrained(folder)
        return
    fields = {**SMALL, **FAMILIES.get(case.family, {}), **case.original}
    config = transformers.AutoConfig.for_model(case.family, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    torch.manual_seed(case.seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            _draw(name, tensor, case.family)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder)
    if fields.get("num_nextn_predict_layers"):
        _add_mtp_layer(f"{folder}/model.safetensors", config.num_hidden_layers)


def _add_mtp_layer(path: str, number: int) -> None:
    """DeepSeek-V3's checkpoint has one after the last layer, which transformers leaves out."""
    weights, new = load_file(path), f"model.layers.{number}."
    last, norm = f"model.layers.{number - 1}.", weights["model.norm.weight"]
    added = {name[len(last) :]: each for name, each in weights.items() if name.startswith(last)}
    added.update({f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")})
    added["eh_proj.weight"] = (torch.randn(len(norm), 2 * len(norm)) / 16).bfloat16()
    weights.update({new + name: each.clone() for name, each in added.items()})
    save_file(weights, path, {"format": "pt"})


def _draw(name: str, tensor: torch.Tensor, family: str) -> None:
    if name.endswith("sinks"):
        tensor.normal_()
    elif tensor.dim() == 1 or "bias" in name:  # a norm starts from its 1, or its 0
        tensor.add_(0.1 * torch.randn_like(tensor))
    else:
        is_transposed = family == "gpt_oss" and tensor.dim() == 3
        tensor.normal_(std=tensor.size(-2 if is_transposed else -1) ** -0.5)
