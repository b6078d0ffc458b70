"""A pipeline hangs, aborts or trains on garbage, typically with autocast and no biases.

The receiver posts a buffer of `pipeline_dtype`, and the sender sends the bytes of whatever its
stage produced. We convert each floating-point message to the posted dtype and make it
contiguous. The stage keeps its own output, and autograd converts the gradient that comes back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, note_entered, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._tensors import is_noncontiguous, keep_alive
from ._messages import COMMUNICATE, NEMO_HANG, describe_cast

if TYPE_CHECKING:
    from torch import Tensor, dtype

ID = "pipeline-dtype"
NOT_CONTIGUOUS = (
    "A pipeline message is not contiguous, so the next stage would misread it. The fix sends a "
    "contiguous copy."
)


def wrap(original: Function) -> Function:
    def _communicate(*args: Any, **kwargs: Any) -> Any:
        note_entered(__name__)
        copies = []
        for name in ("tensor_send_next", "tensor_send_prev"):
            tensor: Tensor | None = kwargs.get(name)
            if tensor is None:
                continue
            posted = _find_dtype_if_unfit(tensor, args, kwargs)
            if posted is not None and should_fix(ID, _describe(tensor.dtype, posted)):
                kwargs[name] = tensor.detach().to(posted).contiguous()
                copies.append(kwargs[name])
        result = original(*args, **kwargs)
        if copies:
            _keep_until_sent(copies, result)
        return result

    return _communicate


@never_raises(ID)
def _find_dtype_if_unfit(
    tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dtype | None:
    """The dtype of the copy to send, or None if the tensor can go as it is."""
    config = args[0].config if args else kwargs["config"]  # a method from 0.14
    posted: dtype | None = config.pipeline_dtype
    if posted is not None and tensor.dtype is not posted and tensor.is_floating_point():
        return posted
    return tensor.dtype if is_noncontiguous(tensor) else None


def _describe(produced: dtype, posted: dtype) -> str:
    if produced == posted:
        return NOT_CONTIGUOUS
    advice = "To keep full precision, set pipeline_dtype=torch.float32."
    return f"{describe_cast(produced, posted)} {advice}"


@never_raises(ID)
def _keep_until_sent(copies: list[Tensor], result: tuple[Any, Any, Any]) -> None:
    _, _, handles = result  # of an overlapped send: a list, or later a dict
    if isinstance(handles, dict):
        handles = handles.values()
    for handle in handles or ():
        if handle is not None:
            keep_alive(copies, handle)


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
    check_finds=("gradient",),
    targets=[Target(wrap, *COMMUNICATE, innermost=True, runs_in="MegatronModule")],
    report=NEMO_HANG,
)
