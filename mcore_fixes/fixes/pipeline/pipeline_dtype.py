"""A pipeline hangs, aborts or trains on garbage, typically with autocast and no biases.

The receiver posts a buffer of `pipeline_dtype`, and the sender sends the bytes of whatever its
stage produced. We convert each floating-point message to the posted dtype and make it
contiguous. The stage keeps its own output, and autograd converts the gradient that comes back.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine import registry
from ...engine.gate import never_raises, should_fix, warn_of_unknown_input
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._tensors import keep_alive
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
        registry.entered.add(__name__)
        copies = []
        for name in ("tensor_send_next", "tensor_send_prev"):
            tensor: Any = kwargs.get(name)
            if tensor is None:
                continue
            try:  # in place of never_raises, since the stages wait for each other here
                posted = (args[0].config if args else kwargs["config"]).pipeline_dtype
                if posted is None or tensor.dtype is posted or not tensor.is_floating_point():
                    posted = None if tensor.is_contiguous() else tensor.dtype
            except Exception as error:
                warn_of_unknown_input(ID, error)
                continue
            if posted is not None and should_fix(ID, _describe(tensor.dtype, posted)):
                kwargs[name] = tensor.detach().to(posted).contiguous()
                copies.append(kwargs[name])
        result = original(*args, **kwargs)
        if copies:
            _keep_until_sent(copies, result)
        return result

    return _communicate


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
    check_finds=("gradient", "layer"),
    targets=[Target(wrap, *COMMUNICATE, innermost=True, runs_in="MegatronModule")],
    report=NEMO_HANG,
)
