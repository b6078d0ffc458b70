"""Megatron's own schedules on stages that are one function each."""

from __future__ import annotations

from typing import Callable, Optional

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

StageFunction = Callable[[Optional[Tensor]], Tensor]


class Stage(torch.nn.Module):
    """Calls `function` with what the stage received, which on the first stage is None."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, function: StageFunction, config: TransformerConfig, chunk: int) -> None:
        super().__init__()
        self.function = function
        self.config = config
        self.vp_stage = chunk

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self.received = tensors[0]


def run_schedule(
    chunks: list[StageFunction],
    shape: tuple[int, int, int],
    dtype: torch.dtype = torch.float32,
    microbatches: int = 1,
    forward_only: bool = True,
    **options: object,
) -> list[Tensor]:
    """Run this rank's `chunks` at PP=2. The last rank returns its outputs."""
    seq_length, micro_batch_size, hidden_size = shape
    virtual = len(chunks) if len(chunks) > 1 else None
    parallel_state.initialize_model_parallel(1, 2, virtual)
    config = TransformerConfig(
        num_layers=2 * len(chunks),
        hidden_size=hidden_size,
        num_attention_heads=1,
        pipeline_model_parallel_size=2,
        virtual_pipeline_model_parallel_size=virtual,
        pipeline_dtype=dtype,
    )
    vars(config).update(options)

    def forward_step(data: None, stage: Stage) -> object:
        return stage.function(stage.received), lambda out: (out.sum(), out.detach().clone())

    outputs: list[Tensor] = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[None] * len(chunks),
        model=[Stage(function, config, index) for index, function in enumerate(chunks)],
        num_microbatches=microbatches,
        seq_length=seq_length,
        micro_batch_size=micro_batch_size,
        forward_only=forward_only,
    )
    return outputs
