"""This rank's stage of a GPT with tied embeddings, in a pipeline of two."""

from __future__ import annotations

from typing import Any

from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

from ....standins import transformer_engine as te_on_cpu


def build(config: TransformerConfig) -> Any:
    te_on_cpu.name_missing_classes()
    is_last = parallel_state.is_pipeline_last_stage()
    others = {"pre_process": not is_last, "post_process": is_last}
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    if is_last and getattr(config, "mtp_num_layers", None):
        others["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    return GPTModel(
        config,
        spec,
        8,
        8,
        position_embedding_type="none",
        share_embeddings_and_output_weights=True,
        **others,
    )
