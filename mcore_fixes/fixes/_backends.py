"""Telling process groups' backends apart, and a group for probes."""

from __future__ import annotations

from typing import Any


def is_fake(backend: str) -> bool:
    """Whether a backend string, `fake` or one such as `cpu:fake,cuda:fake`, names the fake one."""
    return any(part.split(":")[-1].strip() == "fake" for part in backend.lower().split(","))


def is_gloo(group: Any, tensor: Any) -> bool:
    import torch.distributed as dist

    if group == dist.GroupMember.NON_GROUP_MEMBER or not dist.is_initialized():
        return False
    backend = str(dist.get_backend(group)).replace("undefined", "cpu:gloo")  # torch's default
    return backend == "gloo" or f"{tensor.device.type}:gloo" in backend


class SilentGroup:
    """Sends nothing: all of its ranks are taken to hold the same values."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    def size(self) -> int:
        return self._ranks

    def allreduce(self, tensors: Any, *options: Any) -> Any:
        tensors[0].mul_(self._ranks)
        return self  # as the handle too

    def wait(self) -> None:
        pass
