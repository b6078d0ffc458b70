"""One expert's linear layers, of each kind that this image has."""

from __future__ import annotations

import inspect
from typing import Iterator

import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer import TransformerConfig

from .. import Absent, _transformer_engine

NOTE = _transformer_engine.unchecked("experts")

if not hasattr(TransformerConfig, "expert_tensor_parallel_size"):
    raise Absent("This release has no expert_tensor_parallel_size.")


def start(ep: int) -> TransformerConfig:
    """TP=2 with sequence parallelism, and whole experts."""
    sizes = {"expert_tensor_parallel_size": 1, "expert_model_parallel_size": ep}
    parallel_state.initialize_model_parallel(2, **sizes)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    return TransformerConfig(
        num_layers=1,
        hidden_size=2,
        num_attention_heads=2,
        num_moe_experts=2,
        add_bias_linear=False,
        tensor_model_parallel_size=2,
        sequence_parallel=True,
        use_cpu_initialization=True,
        **sizes,
    )


def row_layers(
    config: TransformerConfig, bias: bool
) -> Iterator[tuple[torch.nn.Module, DistributedDataParallel]]:
    """Each has one input and one output, and comes with a model under DDP that holds it."""
    from megatron.core.distributed import DistributedDataParallelConfig

    options = {"config": config, "init_method": torch.nn.init.ones_, "bias": bias}
    options.update(is_expert=True, skip_bias_add=True)
    layers: list[torch.nn.Module] = [
        tensor_parallel.RowParallelLinear(1, 1, input_is_parallel=True, **options)
    ]
    if _transformer_engine.is_here():
        from megatron.core.extensions import transformer_engine as te

        layers.append(te.TERowParallelLinear(1, 1, input_is_parallel=True, **options))
        if "tp_group" in inspect.signature(te.TERowParallelGroupedLinear).parameters:
            options["tp_group"] = parallel_state.get_expert_tensor_parallel_group()
        layers.append(te.TERowParallelGroupedLinear(1, 1, 1, **options))
    for layer in layers:
        # Old optimizers insist on a dense parameter.
        model = torch.nn.ModuleList([layer, torch.nn.Linear(1, 1, bias=False)]).cuda()
        yield layer, DistributedDataParallel(config, DistributedDataParallelConfig(), model)
