"""Where pipeline messages are sent, and what casting one can do."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import dtype

NEMO_HANG = "https://github.com/NVIDIA/NeMo/issues/6396"
P2P = "megatron.core.pipeline_parallel.p2p_communication"
_MESSAGE = "tensor_send_next, tensor_send_prev, tensor_shape"
COMMUNICATE = (
    f"{P2P}:_communicate(*, {_MESSAGE}, config)",
    f"{P2P}:P2PCommunicator._communicate(self, *, {_MESSAGE})",
)


def describe_cast(produced: dtype, posted: dtype) -> str:
    import torch

    overflow = " Values beyond 65504 overflow to inf." if posted == torch.float16 else ""
    return (
        f"A pipeline stage produced {produced}, but the next one posts a buffer of {posted}. The "
        f"fix casts the message to {posted}.{overflow}"
    )
