"""A pipeline hangs, aborts or trains on garbage, typically with autocast and no biases.

The receiver posts a buffer of `pipeline_dtype`, and the sender sends the bytes of whatever its
stage produced. We convert each floating-point message to the posted dtype and make it
contiguous. The stage keeps its own output, and autograd converts the gradient that comes back.
"""

from __future__ import annotations

import weakref
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._tensors import needs_copy
from ._messages import COMMUNICATE, NEMO_HANG, overflow_note

ID = "pipeline-dtype"


def wrap(original: Function) -> Function:
    def _communicate(*args: Any, **kwargs: Any) -> Any:
        copies = []
        for name in ("tensor_send_next", "tensor_send_prev"):
            tensor: Any = kwargs.get(name)
            posted = None if tensor is None else _dtype_if_unfit(tensor, args, kwargs)
            if posted is not None and acts(ID, _message(tensor.dtype, posted)):
                kwargs[name] = tensor.detach().to(posted).contiguous()
                copies.append(kwargs[name])
        result = original(*args, **kwargs)
        if copies:
            _keep_until_sent(copies, result)
        return result

    return _communicate


@inspection(ID)
def _dtype_if_unfit(tensor: Any, args: Any, kwargs: Any) -> Any:
    posted = (args[0].config if args else kwargs["config"]).pipeline_dtype
    if tensor.dtype is not posted and posted is not None and tensor.is_floating_point():
        return posted
    return tensor.dtype if needs_copy(tensor) else None


def _message(produced: Any, posted: Any) -> str:
    if produced == posted:
        return f"a {produced} pipeline message was not contiguous; sent a copy"
    return (
        f"a pipeline stage produced {produced} for a receiver that posts {posted}; sent it as "
        f"{posted}.{overflow_note(posted)} To keep full precision, set "
        "pipeline_dtype=torch.float32."
    )


@inspection(ID)
def _keep_until_sent(copies: list[Any], result: Any) -> None:
    """Nothing else refers to our copies while an overlapped send is under way."""
    handles = result[2] or []
    for handle in filter(None, handles.values() if isinstance(handles, dict) else handles):
        weakref.finalize(handle, id, copies)


FIX = Fix(
    id=ID,
    damage=Damage.HANG,
    symptom="Pipeline parallelism hangs or misreads activations under autocast or bias=false",
    example="At PP=2 with pipeline_dtype=bfloat16, a stage that outputs float32 1, 2, 3, 4 aborts "
    "the next stage on gloo. It should receive 1, 2, 3, 4.",
    checkpoints="A job that hung or aborted has left sound checkpoints. If it ran on, they "
    "still load, but hold weights trained on misread activations.",
    affected={"megatron-core": Releases("0.3")},
    triggers=[
        When(
            "pipeline_model_parallel_size > 1",
            only_if="a stage's output is not of pipeline_dtype, as under autocast",
        )
    ],
    targets=[Target(wrap, *COMMUNICATE, innermost=True)],
    report=NEMO_HANG,
)
