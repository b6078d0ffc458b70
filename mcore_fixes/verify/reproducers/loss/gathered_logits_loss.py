"""Compares GPTModel's loss with torch's cross entropy of the same gathered logits."""

from __future__ import annotations

import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from .. import _transformer_engine
from .._common import on_device, plain

RANKS = 2
RIGHT = "off by 0"


def run() -> object:
    parallel_state.initialize_model_parallel(2)
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), 8, 4, parallel_output=False)
    model = _transformer_engine.with_torch_norms(model).cuda().eval()
    tokens = on_device([[0, 1, 2, 3]]).long()
    inputs = tokens, tokens, on_device(1).repeat(1, 1, 4, 4).triu(1).bool()
    with torch.no_grad():
        right = torch.nn.functional.cross_entropy(model(*inputs)[0], 2 * tokens[0])
        return f"off by {plain(model(*inputs, labels=2 * tokens).mean() - right)}"
