"""What more than one reproducer needs."""

from __future__ import annotations

import importlib
import inspect
from types import ModuleType
from typing import TYPE_CHECKING, Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ... import projects
from ...engine import unwrapping
from ...fix import Function
from ...fixes.fsdp._packages import UNEVEN_DTENSOR

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

DECIMALS = 3


def on_device(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=torch.cuda.current_device())


def plain(values: Tensor | float | list[Any]) -> object:
    """The values as Python's numbers and lists, rounded, and whole ones as integers."""
    numbers = values.tolist() if isinstance(values, Tensor) else values
    if isinstance(numbers, list):
        return [plain(number) for number in numbers]
    rounded = round(float(numbers), DECIMALS)
    return int(rounded) if rounded.is_integer() else rounded


def parameters_of(function: Function, name: str) -> Mapping[str, inspect.Parameter]:
    """The parameters of upstream's function, also where other code has wrapped it."""
    return inspect.signature(unwrapping.look_beneath(function, name)).parameters


def first_wrong(seen: Sequence[object], right: object) -> object:
    """Of several cases that should all give `right`, the first that does not, if there is one."""
    return next((each for each in seen if each != right), seen[0])


def ignore_input_tensor(input_tensor: object) -> None:
    """`set_input_tensor` for a model that is the only stage of its pipeline."""


def start_fake_group(rank: int, size: int) -> None:
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)


def load_uneven_dtensor(project: str) -> ModuleType:
    return importlib.import_module(next(m for m in UNEVEN_DTENSOR if projects.owner(m) == project))


def world_mesh() -> DeviceMesh:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(dist.group.WORLD, "cuda" if torch.cuda.is_available() else "cpu")


def uneven_rows(mesh: DeviceMesh, local: int, whole: int) -> DTensor:
    """A DTensor of `whole` rows, of which this rank has `local`."""
    from torch.distributed.tensor import DTensor, Shard

    rows = on_device([0] * local)
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=(whole,), stride=(1,))
