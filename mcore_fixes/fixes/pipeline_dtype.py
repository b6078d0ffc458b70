"""A pipeline hangs, aborts or trains on garbage, typically with autocast and no biases.

The receiver posts a buffer of `pipeline_dtype`, and the sender sends the bytes of whatever its
stage produced. We convert each floating-point message to the posted dtype and make it
contiguous. The stage keeps its own output, and autograd converts the gradient that comes back.
"""

from __future__ import annotations

from typing import Any

from ..fix import Fix, Function, NotNeeded, Releases, Target
from ..log import announce
from ..recognise import mentions
from ._shared import COMMUNICATE, NEMO_HANG, PendingWork

ID = "pipeline-dtype"


def wrap(original: Function) -> Function:
    if mentions(original, "_as_posted_by_receiver"):
        raise NotNeeded("has the source patch")

    def _communicate(*args: Any, **kwargs: Any) -> Any:
        posted = (args[0].config if args else kwargs["config"]).pipeline_dtype
        converted = []
        for name in ("tensor_send_next", "tensor_send_prev"):
            tensor = kwargs.get(name)
            if tensor is not None and (tensor.dtype is not posted or not tensor.is_contiguous()):
                kwargs[name] = _as_posted(tensor, posted)
                if kwargs[name] is not tensor:
                    converted.append(kwargs[name])
        result = original(*args, **kwargs)
        if converted:
            # Nothing else refers to our buffers while an overlapped send is under way.
            handles = result[2] or []
            for key in list(handles) if isinstance(handles, dict) else range(len(handles)):
                handles[key] = PendingWork(handles[key], converted)
        return result

    return _communicate


def _as_posted(tensor: Any, posted: Any) -> Any:
    if posted is not None and tensor.is_floating_point() and tensor.dtype != posted:
        announce(
            ID,
            f"a pipeline stage produced {tensor.dtype} for a receiver that posts {posted}; "
            f"sent it as {posted}. To keep full precision, set pipeline_dtype=torch.float32.",
        )
        return tensor.detach().to(posted).contiguous()
    if not tensor.is_contiguous():
        announce(ID, f"a {tensor.dtype} pipeline message was not contiguous; sent a copy")
        return tensor.detach().contiguous()
    return tensor


FIX = Fix(
    id=ID,
    symptom="Pipeline parallelism hangs or misreads activations under autocast or bias=false",
    example="At PP=2 with pipeline_dtype=bfloat16, a stage that outputs float32 1, 2, 3, 4 aborts "
    "the next stage on gloo. It should receive 1, 2, 3, 4.",
    targets=[Target(wrap, *COMMUNICATE)],
    affected={"megatron-core": Releases("0.3")},
    bug=NEMO_HANG,
    upstream="pending",
)
