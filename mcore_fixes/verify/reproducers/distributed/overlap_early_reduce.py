"""Takes a step of two microbatches and one of three, with no `no_sync_func`."""

from __future__ import annotations

import torch
import torch.distributed as dist

from megatron.core import distributed
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func

from .... import projects
from .. import Absent, _models
from .._common import ignore_input_tensor, on_device, plain

if projects.minor(projects.version("megatron-core") or "1") < (0, 16):
    raise Absent("This release raises at a second gradient outside no_sync.")

RANKS = 2
RIGHT = 6


def run() -> object:
    config = _models.start(calculate_per_token_loss=False)
    layer = torch.nn.Linear(1, 1, bias=False).cuda()
    vars(layer).update(model_type=ModelType.encoder_or_decoder)
    vars(layer).update(set_input_tensor=ignore_input_tensor)
    settings = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True)
    model = distributed.DistributedDataParallel(config, settings, layer)
    for count in (2, 3):
        model.zero_grad_buffer()
        inputs = on_device([count * (1 + 2 * dist.get_rank())])  # the schedule divides by count

        def forward_step(data: object, model: torch.nn.Module, inputs: object = inputs) -> object:
            for group in model.bucket_groups:  # so that the wrong result is no race
                if group.grad_reduce_handle:
                    group.grad_reduce_handle.wait()
            return model(inputs), lambda output: (output.sum(), {})

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=None,
            model=model,
            num_microbatches=count,
            seq_length=1,
            micro_batch_size=1,
        )
        model.finish_grad_sync()
    return plain(layer.weight.main_grad[0, 0])
