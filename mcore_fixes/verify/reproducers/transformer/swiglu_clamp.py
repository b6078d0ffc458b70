"""Runs an MLP with the fused SwiGLU and a limit of 1, whose gate and value are both 8."""

from __future__ import annotations

import torch

from megatron.core.transformer import TransformerConfig

from .. import Absent, _models
from .._common import on_device, plain

RANKS = 1
RIGHT = 0.731

if not hasattr(TransformerConfig, "activation_func_clamp_value"):
    raise Absent("This release cannot clamp an activation.")


def run() -> object:
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.mlp import MLP, MLPSubmodules

    config = _models.start(
        ffn_hidden_size=1,
        num_moe_experts=2,  # later releases allow the clamp only in such a model
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        bias_activation_fusion=True,
        activation_func_clamp_value=1.0,
    )
    layers = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    mlp = MLP(config, layers, ffn_hidden_size=1).cuda()
    for weight in mlp.parameters():
        weight.data.fill_(1)
    with torch.compiler.set_stance("force_eager"):
        output, _ = mlp(on_device([[[2, 2, 2, 2]]]))
    return plain(output[0, 0, 0])
