"""Where pipeline messages are sent, and what casting one can do."""

from __future__ import annotations

from typing import Any

NEMO_HANG = "https://github.com/NVIDIA/NeMo/issues/6396"
P2P = "megatron.core.pipeline_parallel.p2p_communication"
_MESSAGE = "tensor_send_next, tensor_send_prev, tensor_shape"
COMMUNICATE = (
    f"{P2P}:_communicate(*, {_MESSAGE}, config)",
    f"{P2P}:P2PCommunicator._communicate(self, *, {_MESSAGE})",
)


def overflow_note(posted: Any) -> str:
    import torch

    return " Values beyond 65504 overflow to inf." if posted == torch.float16 else ""
