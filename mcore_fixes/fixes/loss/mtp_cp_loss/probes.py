"""Whether the installed code divides MTP's loss by each rank's own count of targets."""

from __future__ import annotations

import inspect
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ....engine import unwrapping
from ....engine.gate import is_on, run_while_tracing, should_fix_uncounted, warn_skipped
from ....fix import Function
from ..._backends import ProbeGroup
from ..._calls import replacing_attribute
from ..._probing import probe

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

ID = "mtp-cp-loss"
COMPUTE_LOSS = "compute_language_model_loss"
CHANGED_BY_OTHERS = (
    "Other code changes how MTP's targets are weighted, so the fix leaves them alone. Megatron "
    "divides by each CP rank's own count of targets: check that your code allows for that."
)
# In the probe this rank has one target, and the two CP ranks together have four.
WRONG_WEIGHT, RIGHT_WEIGHT = 1.0, 2 / 4


@run_while_tracing
def divides_by_own_count(
    function: Function, cp_group: ProcessGroup, has_mtp_block: bool, is_per_token: bool
) -> bool:
    weight = _probe_weight(function, has_mtp_block)
    if weight is None or weight == RIGHT_WEIGHT:
        return False
    if weight != WRONG_WEIGHT:
        warn_skipped(ID, CHANGED_BY_OTHERS)
        return False
    roll_tensor = sys.modules[function.__module__].roll_tensor
    if not unwrapping.is_changed_by_others(roll_tensor):
        return True
    if not is_on(ID):  # an observer sends nothing
        return should_fix_uncounted(ID)
    return bool(_returns_own_count(cp_group, roll_tensor, is_per_token))


@probe(ID)
def _probe_weight(function: Function, has_mtp_block: bool) -> float | None:
    """The gradient of one target's loss, or None if the function computes no MTP loss."""
    import torch

    attached = []

    def attach(hidden_states: Tensor, loss: Tensor) -> Tensor:
        attached.append(loss)
        return hidden_states

    def leave_in_place(tensor: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return tensor, tensor.sum()

    module = sys.modules[function.__module__]
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(replacing_attribute(module, "roll_tensor", leave_in_place))
        scaler = SimpleNamespace(apply=attach)
        stack.enter_context(replacing_attribute(module, "MTPLossAutoScaler", scaler))
        loss = torch.ones(1, 1, device="cpu", requires_grad=True)
        function(**_make_arguments(function, loss, has_mtp_block))
        if not attached:
            return None
        [gradient] = torch.autograd.grad(attached[0].sum(), loss)
    return float(gradient)


def _make_arguments(function: Function, loss: Tensor, has_mtp_block: bool) -> dict[str, object]:
    import torch

    values: dict[str, object] = {
        "hidden_states": torch.ones(2, 1, 1, device="cpu"),
        "labels": torch.zeros(1, 1, device="cpu"),
        "loss_mask": torch.ones(1, 1, device="cpu"),
        "output_layer": lambda hidden_states, **kwargs: (hidden_states, None),
        COMPUTE_LOSS: lambda *args, **kwargs: loss.clone(),
        "cp_group": ProbeGroup(2, gain=4),
        "config": SimpleNamespace(
            mtp_num_layers=1,
            mtp_loss_scaling_factor=1,
            mtp_detach_heads=False,
            calculate_per_token_loss=False,
            attention_cp_layout="zigzag",
        ),
    }
    values["self"] = SimpleNamespace(
        **values,
        post_process=True,
        mtp_process=has_mtp_block,
        training=False,
        share_embeddings_and_output_weights=False,
    )
    parameters = inspect.signature(function).parameters.values()
    wanted = [p.name for p in parameters if p.name in values or p.default is p.empty]
    return {name: values.get(name) for name in wanted}


@probe(ID)
def _returns_own_count(cp_group: ProcessGroup, roll_tensor: Function, is_per_token: bool) -> bool:
    """A trainer's `roll_tensor` may average the count over CP, which only the real group shows.

    All CP ranks come here together. The first has 126 targets and the second 1, and so no rank
    has the mean.
    """
    import torch

    value = 1.0 if cp_group.rank() == 0 else 0.0
    loss_mask = torch.full((1, 128), value, device=torch.cuda.current_device())
    rolled, count = roll_tensor(loss_mask, shifts=-1, dims=-1, cp_group=cp_group)
    if max(float(count), 1) == max(float(rolled.sum()), 1):
        return True
    is_mean = abs(float(count) * cp_group.size() - 127) < 0.01
    if is_per_token or not is_mean:
        warn_skipped(ID, CHANGED_BY_OTHERS)
    return False
