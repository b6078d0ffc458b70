"""A GPU and a host for Megatron's offloaded optimizer, which splits its weights between the two.

While it makes that split, a tensor counts as on the GPU unless it descends from a `.cpu()` call.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Sequence
from unittest import mock

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..fix import Function

MODULE = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"


class _TwoDevices(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.on_host: dict[int, Tensor] = {}  # by id

    def is_cuda(self, tensor: Tensor) -> bool:
        return id(tensor) not in self.on_host

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ == "to" and list(args[1:]) == ["cuda"]:
            return args[0]
        result = func(*args, **(kwargs or {}))
        is_on_host = func.__name__ == "cpu" or any(id(each) in self.on_host for each in args)
        if is_on_host and isinstance(result, Tensor):
            self.on_host[id(result)] = result
        return result


def install(module: ModuleType) -> None:
    optimizer = module.HybridDeviceOptimizer
    for name in ("_get_sub_optimizer_param_groups", "_move_new_state_to_right_device"):
        setattr(optimizer, name, _with_two_devices(getattr(optimizer, name)))


def _with_two_devices(method: Function) -> Function:
    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        devices = _TwoDevices()
        with devices, mock.patch.object(Tensor, "is_cuda", property(devices.is_cuda)):
            return method(*args, **kwargs)

    return run
