"""The settings that Megatron works out from the others. What hangs on an unknown one is unknown."""

from __future__ import annotations

import math
import re
from typing import Any

from .aliases import NOT_UNDERSTOOD, VIRTUAL
from .settings import DEFAULTS, KNOWN, Settings, parse_text

TP, PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
CP, EP = "context_parallel_size", "expert_model_parallel_size"
EXPERT_TP = "expert_tensor_parallel_size"
TEXTS = {name for name, setting in KNOWN.items() if setting.parse is parse_text}


def add_derived(given: Settings) -> Settings:
    """Settings that are not understood are left out of the result."""
    found = dict(given)
    # Few inputs bother to give this rate, and a rate above 0 clears no run.
    found.setdefault("moe_router_bias_update_rate", DEFAULTS["moe_router_bias_update_rate"])
    found.setdefault("moe_use_legacy_grouped_gemm", False)  # nor does this value
    _derive_layers(found)
    _derive_recompute(found)
    _derive_virtual_stages(found)
    _derive_sizes(found)
    if found.get("use_megatron_fsdp") is True:
        found["use_distributed_optimizer"] = True
    if _are_known(found, "overlap_p2p_comm"):
        found.setdefault("batch_p2p_comm", not found["overlap_p2p_comm"])
    # No verdict needs more of a path or a name than that it is given, and it may hold a secret.
    return {
        name: "given" if value and name in TEXTS else value
        for name, value in found.items()
        if value is not NOT_UNDERSTOOD
    }


def _are_known(found: Settings, *names: str) -> bool:
    return all(found.get(name, NOT_UNDERSTOOD) is not NOT_UNDERSTOOD for name in names)


def _get_pattern(found: Settings) -> Any:
    """A hybrid model's layers, with `|` between stages and `/` before each MTP depth."""
    return found.get("hybrid_layer_pattern") or found.get("hybrid_override_pattern")


def _override(found: Settings, switch: str, name: str, value: object) -> None:
    """If `switch` is on, `name` gets that value."""
    if found.get(switch):
        found[name] = value if _are_known(found, switch) else NOT_UNDERSTOOD


def _derive_layers(found: Settings) -> None:
    pattern, spec = _get_pattern(found), found.get("spec")
    if pattern is NOT_UNDERSTOOD:
        found.update(mamba=pattern, gated_delta_net=pattern)
        for name in ("mtp_num_layers", "multi_latent_attention"):
            found[name] = found.get(name) or pattern
    elif pattern:
        found["mamba"] = "M" in pattern
        if "G" in pattern:
            found["gated_delta_net"] = True
        if "D" in pattern or "+" in pattern:
            found["multi_latent_attention"] = True
        if "/" in pattern:
            found["mtp_num_layers"] = pattern.count("/")
    elif isinstance(spec, str) and re.search("mamba|hybrid", spec, re.IGNORECASE):
        found["mamba"] = True
    elif "is_hybrid_model" in found and spec is not NOT_UNDERSTOOD:
        found.setdefault("mamba", found["is_hybrid_model"])

    if _are_known(found, "experimental_attention_variant"):
        variant = found["experimental_attention_variant"] or ""
        found.setdefault("gated_delta_net", "gated_delta" in variant or "gdn" in variant)

    activation = found.get("activation_func")
    if isinstance(activation, str) and "swiglu" in activation:  # as NeMo 1 names it
        found["swiglu"] = True
    elif found.get("gated_linear_unit") is False:
        found.setdefault("swiglu", False)
    elif found.get("gated_linear_unit") is True and isinstance(activation, str):
        found.setdefault("swiglu", "silu" in activation)
    _override(found, "use_rotary_position_embeddings", "position_embedding_type", "rope")


def _derive_recompute(found: Settings) -> None:
    _override(found, "recompute_activations", "recompute_granularity", "selective")
    if found.get("recompute_granularity") is None:
        _override(found, "moe_layer_recompute", "recompute_granularity", "selective")


def _derive_virtual_stages(found: Settings) -> None:
    if not found.get(VIRTUAL):
        per_chunk = found.get("num_layers_per_virtual_pipeline_stage")
        layout = found.get("pipeline_model_parallel_layout") or _get_pattern(found)
        if per_chunk:
            found[VIRTUAL] = NOT_UNDERSTOOD
            if _are_known(found, "num_layers_per_virtual_pipeline_stage", "num_layers", PP):
                chunks = (found["num_layers"] or 0) / (per_chunk * found[PP])
                found[VIRTUAL] = math.ceil(chunks) or 2  # at least, if the layers are not given
        elif layout:
            found[VIRTUAL] = NOT_UNDERSTOOD
            is_plain = isinstance(layout, str) and re.fullmatch(r"[^()\[\s]+", layout)
            if is_plain and _are_known(found, PP):
                found[VIRTUAL] = math.ceil(len(layout.split("|")) / found[PP])
    if found.get(VIRTUAL) == 1:
        found[VIRTUAL] = None


def _derive_sizes(found: Settings) -> None:
    if EXPERT_TP in found and not found[EXPERT_TP]:
        found[EXPERT_TP] = found.get(TP, NOT_UNDERSTOOD)
    if _are_known(found, EP) and found[EP] > 1 and not _are_known(found, "num_experts"):
        found["num_experts"] = True  # however many
    if found.get(TP) == 1:
        found["sequence_parallel"] = False
    # An RL job that is not colocated gives some of its GPUs to generation.
    if _are_known(found, "nnodes", "nproc_per_node") and found.get("colocated", True) is True:
        found.setdefault("world_size", found["nnodes"] * found["nproc_per_node"])
    if _are_known(found, "world_size", TP, PP, CP):
        replicas, rest = divmod(found["world_size"], found[TP] * found[PP] * found[CP])
        if not rest:
            found.setdefault("data_parallel_size", replicas)
