"""Megatron's own schedules on stages that are one function each."""

from __future__ import annotations

from typing import Any, Callable

import torch

from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig


class Stage(torch.nn.Module):  # type: ignore[misc]
    """Calls `function` with what the stage received, which on the first stage is None."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, function: Callable[[Any], Any], config: Any, chunk: int) -> None:
        super().__init__()
        self.function, self.config, self.vp_stage = function, config, chunk

    def set_input_tensor(self, tensors: Any) -> None:
        self.received = tensors[0]


def run_schedule(
    chunks: list[Callable[[Any], Any]],
    shape: tuple[int, int, int],
    dtype: Any = torch.float32,
    microbatches: int = 1,
    forward_only: bool = True,
    **options: Any,
) -> list[Any]:
    """Run this rank's `chunks` at PP=2. The last rank returns its outputs."""
    virtual = len(chunks) if len(chunks) > 1 else None
    parallel_state.initialize_model_parallel(1, 2, virtual)
    config = TransformerConfig(
        num_layers=2 * len(chunks),
        hidden_size=shape[2],
        num_attention_heads=1,
        pipeline_model_parallel_size=2,
        virtual_pipeline_model_parallel_size=virtual,
        pipeline_dtype=dtype,
    )
    vars(config).update(options)

    def forward_step(data: Any, stage: Stage) -> Any:
        return stage.function(stage.received), lambda out: (out.sum(), out.detach().clone())

    outputs: list[Any] = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[None] * len(chunks),
        model=[Stage(function, config, index) for index, function in enumerate(chunks)],
        num_microbatches=microbatches,
        seq_length=shape[0],
        micro_batch_size=shape[1],
        forward_only=forward_only,
    )
    return outputs
