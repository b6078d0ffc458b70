"""Takes the norm under no_shard, of gradients 3 and 4 in the experts and 12 in a dense weight."""

from __future__ import annotations

import torch
import torch.distributed as dist

from megatron.core import optimizer as optimizers
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig

from .... import projects
from ....fix import Releases
from .. import Absent
from .._common import on_device, plain
from . import _wrapping

RANKS = 2
RIGHT = 13

if not Releases("0.16").include(projects.version("megatron-core")):
    raise Absent("This release's Megatron-FSDP has no expert parallelism.")


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.dense = torch.nn.Linear(1, 1, bias=False)
        self.experts = torch.nn.Linear(1, 1, bias=False)

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        return self.experts(value) + self.dense(torch.full_like(value, 6))


def run() -> object:
    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=1,
        num_moe_experts=2,
        expert_model_parallel_size=2,
        calculate_per_token_loss=True,  # so that no gradient is averaged
    )
    model = _wrapping.wrap(config, Layer(), "no_shard")
    settings = optimizers.OptimizerConfig(lr=0, use_distributed_optimizer=True)
    optimizer = optimizers.get_megatron_optimizer(settings, [model])
    with model.no_sync():  # the schedule enters it for all but the last microbatch
        pass
    model(on_device([3 + dist.get_rank()])).sum().backward()
    model.finish_grad_sync()
    norm = plain(float(optimizer.get_grad_norm()))
    return norm if dist.get_rank() == 0 else None
