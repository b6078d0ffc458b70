"""One weight of value 1 under Megatron-FSDP, on one rank."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Callable

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.optim import Optimizer

from .... import projects
from ....fixes.fsdp._packages import PACKAGES
from .. import Absent


def load(project: str) -> ModuleType:
    name = f"{PACKAGES[project]}.fully_shard"
    if not projects.has_module(name):
        raise Absent("This release has no fully_shard.")
    return importlib.import_module(name)


def build(
    module: ModuleType, optimizer_type: Callable[..., Optimizer]
) -> tuple[torch.nn.Module, Optimizer]:
    layer = torch.nn.Linear(1, 1, bias=False).cuda()
    torch.nn.init.ones_(layer.weight)
    device = layer.weight.device
    mesh = init_device_mesh(device.type, (1, 1), mesh_dim_names=("dp", "tp"))
    model = torch.nn.Sequential(layer)
    return module.fully_shard(
        model,
        optimizer_type(model.parameters(), lr=1),
        device_mesh=mesh,
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[torch.nn.Linear],
        device=device,
    )


def update(model: torch.nn.Module, optimizer: Optimizer, microbatches: int) -> torch.Tensor:
    """How far one step moves the weight, with gradient 1 in each microbatch."""
    one = torch.ones(1, device=torch.cuda.current_device())
    for _ in range(microbatches):
        model(one.clone().requires_grad_()).sum().backward()
    optimizer.step()
    with torch.no_grad():
        return 1 - model(one).sum()
