"""Takes two steps with a deferred output layer, and reads its gradient on both replicas."""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from megatron.core import distributed, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer import TransformerConfig

from .. import Unchecked, _models
from .._common import on_device, plain

RANKS = 2
RIGHT = 4

if "fused_weight_gradient_mlp_cuda" not in sys.modules:
    raise Unchecked("Deferring needs apex's fused weight gradient.")


class Stage(torch.nn.Module):
    """What the schedule asks of a model that defers."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = pre_process = post_process = True

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        buffers: dict[str, list[Tensor]] = {
            "embedding_activation_buffer": [],
            "grad_output_buffer": [],
        }
        self.__dict__.update(buffers)
        self.output_layer = tensor_parallel.ColumnParallelLinear(
            1, 1, config=config, init_method=torch.nn.init.ones_, bias=False, **buffers
        )

    def set_input_tensor(self, tensors: object) -> None:
        pass

    def forward(self) -> Tensor:
        output, _ = self.output_layer(on_device([[[2 + 4 * torch.distributed.get_rank()]]]))
        return output


def run() -> object:
    config = _models.start(hidden_size=1, num_attention_heads=1, gradient_accumulation_fusion=True)
    config.defer_embedding_wgrad_compute = True  # in a pipeline of one stage, to need two ranks
    stage = Stage(config).cuda()
    overlap = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True)
    model = distributed.DistributedDataParallel(config, overlap, stage)
    config.no_sync_func = model.no_sync
    config.finalize_model_grads_func = lambda *args, **kwargs: model.finish_grad_sync()
    for _ in range(2):  # newer releases do not overlap in the first step
        model.zero_grad_buffer()
        schedules.forward_backward_pipelining_without_interleaving(
            forward_step_func=lambda data, model: (model(), lambda out: (out.sum(), None)),
            data_iterator=None,
            model=model,
            num_microbatches=2,
            seq_length=1,
            micro_batch_size=1,
        )
    # What a wrong run ends up with depends on who wins the race.
    is_right = plain(stage.output_layer.weight.main_grad.sum()) == RIGHT
    return RIGHT if is_right else "not the mean"
