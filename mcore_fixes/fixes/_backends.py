"""Process groups: telling their backends apart, their key-value store, and a group for probes."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup, Store


def is_fake(backend: str) -> bool:
    """Whether a backend string, `fake` or one such as `cpu:fake,cuda:fake`, names the fake one."""
    return any(part.split(":")[-1].strip() == "fake" for part in backend.lower().split(","))


def is_gloo(group: ProcessGroup | None, tensor: Tensor) -> bool:
    """Whether the group sends that tensor over gloo."""
    import torch.distributed as dist

    if group == dist.GroupMember.NON_GROUP_MEMBER:  # type: ignore[comparison-overlap]
        return False
    if not dist.is_initialized():
        return False
    backend = str(dist.get_backend(group)).replace("undefined", "cpu:gloo")  # torch's default
    return backend == "gloo" or f"{tensor.device.type}:gloo" in backend


def pipeline_store() -> Store:
    """The key-value store that this pipeline's stages share.

    Through it a stage can tell the other stages something without a collective, which would hang
    if one of them did not take part.
    """
    from torch.distributed.distributed_c10d import _world

    from megatron.core import parallel_state

    _, store = _world.pg_map[parallel_state.get_pipeline_model_parallel_group()]
    return store


class ProbeGroup:
    """A process group for probes, which sends nothing.

    An all-reduce multiplies by `gain`, by default as if all ranks held the same values.
    """

    def __init__(self, ranks: int, gain: int | None = None) -> None:
        self._ranks = ranks
        self._gain = gain or ranks

    def size(self) -> int:
        return self._ranks

    def rank(self) -> int:
        return 0

    def allreduce(self, tensors: list[Tensor], *options: object) -> ProbeGroup:
        tensors[0].mul_(self._gain)
        return self  # as the handle too

    def wait(self) -> None:
        pass
