"""Runs the first of two stages of NeMo's transformer, without biases or bias fusions."""

from __future__ import annotations

import inspect

import torch
from nemo.collections.nlp.modules.common.megatron import transformer

from .. import Absent
from .._common import on_device

RANKS = 2
RIGHT = "torch.bfloat16"

if "config" in inspect.signature(transformer.ParallelTransformer.__init__).parameters:
    raise Absent("This release sends through a megatron-core that pipeline-dtype covers.")


def run() -> object:
    transformer.parallel_state.initialize_model_parallel(1, 2)
    if torch.cuda.is_available():
        transformer.tensor_parallel.model_parallel_cuda_manual_seed(1)
    if torch.distributed.get_rank() > 0:
        return None
    stage = transformer.ParallelTransformer(
        init_method=torch.nn.init.xavier_normal_,
        output_layer_init_method=torch.nn.init.xavier_normal_,
        num_layers=2,
        hidden_size=16,
        ffn_hidden_size=16,
        num_attention_heads=2,
        post_process=False,
        precision="bf16",
        bias=False,
        bias_activation_fusion=False,
        bias_dropout_add_fusion=False,
        masked_softmax_fusion=False,
        use_cpu_initialization=True,
    )
    hidden, mask = on_device(range(64)).view(4, 1, 16), on_device(0).repeat(1, 1, 4, 4).bool()
    return str(stage.cuda().eval()(hidden, mask).dtype)
