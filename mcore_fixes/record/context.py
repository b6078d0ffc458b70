"""What a record says about its run: the layout, the settings, the precision and the fixes."""

from __future__ import annotations

import hashlib
import os
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch.nn import Module

from ..engine import registry, states
from ..engine.registry import APPLIED, NOT_NEEDED, Topic

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer
    from megatron.core.transformer import TransformerConfig

SIZES = {
    "TP": "tensor_model_parallel_size",
    "PP": "pipeline_model_parallel_size",
    "VPP": "virtual_pipeline_model_parallel_size",
    "CP": "context_parallel_size",
    "EP": "expert_model_parallel_size",
    "ETP": "expert_tensor_parallel_size",
}
# `check` itself asks about these.
OTHER_SETTINGS = [
    "clip_grad",
    "moe_router_topk",
    "sequence_parallel",
    "moe_expert_capacity_factor",
    "optimizer",
    "muon_tp_mode",
]
JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "RAY_JOB_ID", "TORCHELASTIC_RUN_ID")


def name_job() -> str:
    return next(filter(None, map(os.environ.get, JOB_VARIABLES)), "")


def read_layout(config: TransformerConfig) -> dict[str, int]:
    layout = {short: getattr(config, name, None) or 1 for short, name in SIZES.items()}
    if not getattr(config, "num_moe_experts", None):
        layout.update(EP=1, ETP=1)
    model_size = layout["TP"] * layout["PP"] * layout["CP"]
    return {**layout, "DP": max(torch.distributed.get_world_size() // model_size, 1)}


def read_settings(chunks: Sequence[Module], optimizer: MegatronOptimizer) -> dict[str, Any]:
    """Under Megatron-LM's names, as far as the three configs have them."""
    config: Any = chunks[0].config
    found: dict[str, Any] = {}
    for each in (
        getattr(optimizer, "config", None),
        getattr(chunks[0], "ddp_config", None),
        config,
    ):
        found.update(getattr(each, "__dict__", {}))
    found.update(
        num_experts=found.get("num_moe_experts"),
        data_parallel_size=read_layout(config)["DP"],
        gated_delta_net=_has_layer(chunks, "GatedDeltaNet"),
        mamba=_has_layer(chunks, "MambaMixer"),
        transformer_impl="transformer_engine" if _has_te_linear(chunks) else "local",
    )
    names = {name for fix in registry.fixes().values() for name in fix.setting_names()}
    wanted = sorted(found.keys() & {*names, *OTHER_SETTINGS})
    return {name: found[name] for name in wanted if _is_plain(found[name])}


def _is_plain(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str))


def _has_layer(chunks: Sequence[Module], class_name: str) -> bool:
    classes = {type(module) for chunk in chunks for module in chunk.modules()}
    return any(base.__name__ == class_name for each in classes for base in each.__mro__)


def _has_te_linear(chunks: Sequence[Module]) -> bool:
    classes = {base for chunk in chunks for m in chunk.modules() for base in type(m).__mro__}
    return any(
        c.__module__.startswith("transformer_engine") and "Linear" in c.__name__ for c in classes
    )


def read_precision(chunks: Sequence[Module], autocast: torch.dtype | None) -> str:
    config: Any = chunks[0].config
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    dtypes = {autocast, config.pipeline_dtype, *(parameter.dtype for parameter in parameters)}
    if config.enable_autocast:
        dtypes.add(config.autocast_dtype)
    if getattr(config, "fp8", None) or getattr(config, "fp4", None):
        return "fp8"
    if torch.bfloat16 in dtypes:
        return "bf16"
    if torch.float16 in dtypes:
        return "fp16"
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "fp32"
    # Otherwise Transformer Engine's fp32 GEMMs take TF32, whatever torch is told.
    is_on_gpu = any(parameter.device.type == "cuda" for parameter in parameters)
    return "tf32" if _allows_tf32() or (is_on_gpu and _has_te_linear(chunks)) else "fp32"


def _allows_tf32() -> bool:
    """Once a program has set `fp32_precision`, which torch 2.9 added, `allow_tf32` raises."""
    matmul = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def read_dropout(chunks: Sequence[Module]) -> list[float]:
    """The rates above 0, with those of an adapter's own modules."""
    config: Any = chunks[0].config
    rates = {config.hidden_dropout, config.attention_dropout}
    rates.add(getattr(config, "moe_input_jitter_eps", None))
    rates.update(m.p for c in chunks for m in c.modules() if isinstance(m, torch.nn.Dropout))
    return sorted(float(rate) for rate in rates if rate)


def digest_rng() -> str:
    """Under tensor parallelism, dropout draws from the generators of Megatron's tracker."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    digest = hashlib.sha256()
    for state in [torch.cuda.get_rng_state(), *get_cuda_rng_tracker().get_states().values()]:
        digest.update(bytes((state if torch.is_tensor(state) else state.get_state()).tolist()))
    return digest.hexdigest()[:16]


def find_fixes_off() -> dict[str, bool]:
    """The fixes whose bugs this run may have, each with whether it has seen its bug."""
    found = {}
    for fix_id, state in states.all_states().items():
        record = registry.records[fix_id]
        is_bypassed = bool(state.texts_about(Topic.SKIPPED))
        is_in_force = state.name in (APPLIED, NOT_NEEDED) and not is_bypassed
        would_have_seen = record.only_observes and record.fix.observable and not record.notes
        if record.fix.check_finds and not is_in_force and (record.hits or not would_have_seen):
            found[fix_id] = bool(record.hits) or is_bypassed
    return found
