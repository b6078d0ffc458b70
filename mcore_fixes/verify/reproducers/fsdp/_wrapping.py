"""A module under Megatron's own wrapper of Megatron-FSDP."""

from __future__ import annotations

import importlib
from typing import Any
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh

from megatron.core import distributed
from megatron.core.transformer import TransformerConfig

from .... import projects
from .. import Absent

NAME = "megatron.core.distributed.fsdp.mcore_fsdp_adapter"
if not projects.has_module(NAME):
    raise Absent("This release has no Megatron-FSDP.")


def wrap(config: TransformerConfig, module: torch.nn.Module, strategy: str) -> Any:
    settings = distributed.DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=True,
        overlap_param_gather=True,
        data_parallel_sharding_strategy=strategy,
    )
    from_group, device = DeviceMesh.from_group, torch.empty(0).cuda().device

    def on_this_device(group: Any, device_type: str, *args: Any, **kwargs: Any) -> DeviceMesh:
        return from_group(group, device.type, *args, **kwargs)

    with mock.patch.object(DeviceMesh, "from_group", on_this_device):
        wrapper = importlib.import_module(NAME).FullyShardedDataParallel
        return wrapper(config, settings, torch.nn.Sequential(module).cuda(), device=device)
