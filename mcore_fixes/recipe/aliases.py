"""One table of the other names that settings go by, and the parsing of a candidate's text."""

from __future__ import annotations

from typing import Any

from .settings import KNOWN, Settings

NOT_UNDERSTOOD: Any = object()  # the value of a setting that the input names, but does not fix
VIRTUAL = "virtual_pipeline_model_parallel_size"
HALF = ("bf16", "fp16")
ALIASES = {
    "activation": "activation_func",
    "activations_checkpoint_granularity": "recompute_granularity",
    "actor_num_gpus_per_node": "nproc_per_node",
    "actor_num_nodes": "nnodes",
    "bias": "add_bias_linear",
    "bias_activation_fusion": "bias_swiglu_fusion",
    "bias_dropout_add_fusion": "bias_dropout_fusion",
    "cluster.gpus_per_node": "nproc_per_node",
    "defer_embedding_wgrad": "defer_embedding_wgrad_compute",
    "dist_ckpt_format": "ckpt_format",
    "dtype": "precision",
    "linear_attention_type": "experimental_attention_variant",
    "mcore_model": "load",
    "mixed_precision": "precision",
    "model._target_": "spec",
    "model.activation_func._target_": "activation_func",
    "model.config.activation_func._target_": "activation_func",
    "model.transformer.activation_func._target_": "activation_func",
    "n_gpus_per_node": "nproc_per_node",
    "num_moe_experts": "num_experts",
    "num_nodes": "nnodes",
    "num_virtual_stages_per_pipeline_rank": VIRTUAL,
    "output_dir": "save",
    "overlap_grad_sync": "overlap_grad_reduce",
    "policy.generation.colocated.enabled": "colocated",
    "torch_dtype": "precision",
    "train_micro_batch_size": "micro_batch_size",
    "trainer.placement.policy_num_gpus_per_node": "nproc_per_node",
    "trainer.placement.policy_num_nodes": "nnodes",
    "trainer.devices": "nproc_per_node",
    "use_custom_fsdp": "use_megatron_fsdp",
}
OPPOSITES = {
    "disable_moe_grouped_gemm": "moe_grouped_gemm",
    "load_optim": "no_load_optim",
    "no_moe_grouped_gemm": "moe_grouped_gemm",
    **{s.negated_by[2:].replace("-", "_"): name for name, s in KNOWN.items() if s.negated_by},
}


def name_of(key: str) -> str | None:
    """Megatron-LM's name for a flag or a dotted key, if it is a setting that matters here."""
    leaf = key.rpartition(".")[-1]
    name = ALIASES.get(key) or ALIASES.get(leaf) or OPPOSITES.get(leaf) or leaf
    return name if name in KNOWN else None


def translate(key: str, text: str) -> Settings:
    """The settings that one candidate gives."""
    if key == "trainer.strategy.fsdp":  # NeMo 2's
        return {"use_megatron_fsdp": NOT_UNDERSTOOD if "${" in text else text == "megatron"}
    name = name_of(key)
    if name is None:
        return {}
    value = _parse(name, text.strip().strip("'\""))
    if name == "precision":
        return {each: value if value is NOT_UNDERSTOOD else value == each for each in HALF}
    if key.rpartition(".")[-1] in OPPOSITES and value is not NOT_UNDERSTOOD:
        value = not value
    return {name: value}


def _parse(name: str, text: str) -> object:
    if "${" in text or text == "???":  # which is how OmegaConf writes a missing value
        return NOT_UNDERSTOOD
    try:
        return KNOWN[name].parse(text)
    except ValueError:
        return NOT_UNDERSTOOD
