"""Telling process groups' backends apart."""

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
