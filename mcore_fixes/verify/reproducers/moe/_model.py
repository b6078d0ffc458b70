"""A one-layer GPT with experts, from Megatron's local layers."""

from __future__ import annotations

from typing import Any

import torch

from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

from ....standins import transformer_engine as te_on_cpu
from .. import Absent, _models
from .._common import parameters_of


def require(field: str) -> None:
    if field not in TransformerConfig.__dataclass_fields__:
        raise Absent(f"This release has no {field}.")


def require_padding_mask() -> None:
    if "padding_mask" not in parameters_of(GPTModel.forward, "forward"):
        raise Absent("This release's model takes no padding mask.")


def build(**fields: Any) -> Any:
    from megatron.core.transformer.moe import moe_utils

    te_on_cpu.name_missing_classes()
    vars(moe_utils).setdefault("te_general_gemm", None)  # some releases need the name without TE
    usual = {"num_moe_experts": 2, "moe_router_topk": 1, "moe_router_pre_softmax": True}
    quiet = {"hidden_dropout": 0, "attention_dropout": 0, "add_bias_linear": False}
    config = _models.start(**{"num_layers": 1, **usual, **quiet, **fields})
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    mtp = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    return GPTModel(config, spec, 8, 8, mtp_block_spec=mtp or None).cuda()


def run(model: Any, **inputs: Any) -> torch.Tensor:
    """The losses of one row of 8 tokens."""
    tokens = torch.arange(8).cuda()[None]
    future = torch.ones(1, 1, 8, 8).triu(1).bool().cuda()
    return model(tokens, tokens, future, labels=tokens, **inputs)
