"""What more than one fix needs."""

from __future__ import annotations

from typing import Any, Callable

import wrapt

MEGATRON_LM = "https://github.com/NVIDIA/Megatron-LM"
NEMO_HANG = "https://github.com/NVIDIA/NeMo/issues/6396"
TORCH_GATHER = "https://github.com/pytorch/pytorch/pull/159549"

P2P = "megatron.core.pipeline_parallel.p2p_communication"
_MESSAGE = "tensor_send_next, tensor_send_prev, tensor_shape"
COMMUNICATE = (
    f"{P2P}:_communicate(*, {_MESSAGE}, config)",
    f"{P2P}:P2PCommunicator._communicate(self, *, {_MESSAGE})",
)
LAYERS = "megatron.core.tensor_parallel.layers"
# Megatron-FSDP is part of megatron-core, and also a distribution of its own.
UNEVEN_DTENSOR = (
    "megatron.core.distributed.fsdp.src.megatron_fsdp.uneven_dtensor",
    "megatron_fsdp.uneven_dtensor",
)


def tensor_parallel_group(group: Any) -> Any:
    """`group`, or Megatron's global one where a release has no such argument."""
    from megatron.core import parallel_state

    return parallel_state.get_tensor_model_parallel_group() if group is None else group


def is_fake(backend: str) -> bool:
    """Whether a backend string, `fake` or one such as `cpu:fake,cuda:fake`, names the fake one."""
    return any(part.split(":")[-1].strip() == "fake" for part in backend.lower().split(","))


def needs_copy(value: Any) -> bool:
    """Whether `value` is a dense tensor whose elements do not lie in order in memory."""
    import torch

    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and not value.is_contiguous()


class PendingWork(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The handle of an asynchronous operation that runs on temporary buffers.

    Keeps `buffers` alive as long as the handle lives, and calls `finish` once, as soon as the
    caller can know that the operation is complete.
    """

    def __init__(self, work: Any, buffers: Any, finish: Callable[[], None] | None = None) -> None:
        super().__init__(work)
        self._self_buffers = buffers
        self._self_finish = finish

    def _finish(self) -> None:
        finish, self._self_finish = self._self_finish, None
        if finish:
            finish()

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__.wait(*args, **kwargs)
        self._finish()
        return result

    def is_completed(self) -> bool:
        completed: bool = self.__wrapped__.is_completed()
        if completed:
            self._finish()
        return completed

    def get_future(self) -> Any:
        def finished(future: Any) -> Any:
            value = future.value()
            self._finish()
            return value

        return self.__wrapped__.get_future().then(finished)
