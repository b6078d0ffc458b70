"""The gradient that Megatron-FSDP has after two microbatches on two ranks."""

from __future__ import annotations

from types import ModuleType

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from .._common import on_device, plain

RIGHT = 4


def sum_of_two_means(module: ModuleType, strategy: str, dtype: torch.dtype) -> object:
    return first_gradient(module, dtype, microbatches=2, zero_dp_strategy=strategy)


def first_gradient(
    module: ModuleType, dtype: torch.dtype, microbatches: int, **options: object
) -> object:
    """The ranks have gradients 1 and 3 in each microbatch. The weights fill both ranks' shards."""
    layer = torch.nn.Linear(64, 64, bias=False).to(dtype).cuda()
    device = layer.weight.device
    inner = torch.nn.Sequential(layer)
    model, _ = module.fully_shard(
        inner,
        torch.optim.SGD(inner.parameters(), lr=0),
        device_mesh=init_device_mesh(device.type, (2, 1), mesh_dim_names=("dp", "tp")),
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[torch.nn.Linear],
        device=device,
        **options,
    )
    for _ in range(microbatches):
        inputs = on_device([1 + 2 * dist.get_rank()] * 64).to(dtype)
        model(inputs.requires_grad_()).sum().backward()
    if not model.model_auto_sync:
        model.finish_grad_sync()
    [weight] = model.parameters()
    return plain(weight.grad.to_local()[0, 0])
