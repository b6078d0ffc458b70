"""What more than one reproducer needs."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

import torch
import torch.distributed as dist

from ... import projects
from ...engine import layers
from ...fixes.fsdp._packages import UNEVEN_DTENSOR

DECIMALS = 3


def on_device(values: Any) -> Any:
    return torch.tensor(values, dtype=torch.float32, device=torch.cuda.current_device())


def plain(tensor: Any) -> Any:
    """A tensor's values rounded, whole ones as integers."""
    values = tensor.tolist() if isinstance(tensor, torch.Tensor) else tensor
    if isinstance(values, list):
        return [plain(value) for value in values]
    rounded = round(float(values), DECIMALS)
    return int(rounded) if rounded.is_integer() else rounded


def parameters_of(function: Any, name: str) -> Any:
    """Of upstream's function, also where other code has wrapped it."""
    return inspect.signature(layers.look_beneath(function, name)).parameters


def first_wrong(seen: list[Any], right: Any) -> Any:
    """Of several cases that should all give the same."""
    return next((each for each in seen if each != right), seen[0])


def start_fake_group(rank: int, size: int) -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)


def load_uneven_dtensor(project: str) -> Any:
    return importlib.import_module(next(m for m in UNEVEN_DTENSOR if projects.owner(m) == project))


def world_mesh() -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(dist.group.WORLD, "cuda" if torch.cuda.is_available() else "cpu")


def uneven_rows(mesh: Any, local: int, whole: int) -> Any:
    """A DTensor of `whole` rows, of which this rank has `local`."""
    from torch.distributed.tensor import DTensor, Shard

    rows = on_device([0] * local)
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=(whole,), stride=(1,))
