"""What more than one fix needs."""

from __future__ import annotations

from typing import Any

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


def is_fake(backend: str) -> bool:
    """Whether a backend string, `fake` or one such as `cpu:fake,cuda:fake`, names the fake one."""
    return any(part.split(":")[-1].strip() == "fake" for part in backend.lower().split(","))


def needs_copy(value: Any) -> bool:
    """Whether `value` is a dense tensor whose elements do not lie in order in memory."""
    import torch

    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and not value.is_contiguous()


def overflow_note(posted: Any) -> str:
    import torch

    return " Values beyond 65504 overflow to inf." if posted == torch.float16 else ""


def in_torch_distributed(call: str) -> tuple[str, str]:
    """Both of a function's public names, since other code often wraps just one of them."""
    return f"torch.distributed.distributed_c10d:{call}", f"torch.distributed:{call}"
