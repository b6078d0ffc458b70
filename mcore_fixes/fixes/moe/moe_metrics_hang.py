"""Logging the MoE losses hangs a pipeline in which some stage has no MoE layer.

Each loss's values are summed over the stages. A stage that has recorded none stays away, or under
multi-token prediction brings too short a tensor. We give every stage the same names and lengths.
Before 0.12 nobody tells a stage the names, so the stages exchange them, once.
"""

from __future__ import annotations

import inspect
import sys
import threading
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import NOT_INVOLVED, Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM
from ._router_losses import MOE_UTILS

ID = "moe-metrics-hang"
SAID = "this stage lacked the other stages' MoE losses; filled them in with zeros"
GROUPS = ("tensor_and_context_parallel", "context_parallel", "tensor_model_parallel")
_call = threading.local()  # its `length` is that of the stages which have MoE layers


def wrap_track(original: Function) -> Function:
    signature = inspect.signature(original)

    @inspection(ID)
    def length_with_mtp(args: Any, kwargs: Any) -> int | None:
        given = signature.bind(*args, **kwargs).arguments
        more = given.get("force_initialize") and given.get("mtp_num_layers")
        return given["num_layers"] + more if more else None

    def track_moe_metrics(*args: Any, **kwargs: Any) -> Any:
        _call.length = length_with_mtp(args, kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            _call.length = None

    return track_moe_metrics


def wrap_reduce(original: Function) -> Function:
    is_told_the_names = "track_names" in inspect.signature(original).parameters
    agreed: dict[Any, dict[str, Any]] = {}  # by pipeline group: its stages' names

    def reduce_tracker(*args: Any, **kwargs: Any) -> Any:
        import torch

        if is_told_the_names:
            for entry in _too_short(getattr(_call, "length", None)) or ():
                if acts(ID, SAID):
                    missing = _call.length - len(entry["values"])
                    entry["values"] = torch.nn.functional.pad(entry["values"], (0, missing))
        elif (stages := _stages()) is not None and acts(ID, None):
            agreed[stages] = agreed.get(stages) or _exchange_names(stages)  # until there are some
            _fill_in(agreed[stages])
        return original(*args, **kwargs)

    return reduce_tracker


@inspection(ID)
def _too_short(length: int | None) -> list[Any]:
    entries = sys.modules[MOE_UTILS].get_moe_layer_wise_logging_tracker().values() if length else ()
    return [entry for entry in entries if len(entry["values"]) < (length or 0)]


@inspection(ID)
def _stages() -> Any:
    from megatron.core import parallel_state as state

    is_pipeline = (
        state.model_parallel_is_initialized() and state.get_pipeline_model_parallel_world_size() > 1
    )
    return state.get_pipeline_model_parallel_group() if is_pipeline else None


def _tracker_and_groups() -> tuple[dict[str, Any], dict[str, Any]]:
    from megatron.core import parallel_state as state

    groups = {name: getattr(state, f"get_{name}_group")() for name in GROUPS}
    return state.get_moe_layer_wise_logging_tracker(), groups


def _exchange_names(stages: Any) -> dict[str, Any]:
    """For each loss of any stage, its length and the name of the group that it is summed over."""
    import torch.distributed as dist

    tracker, groups = _tracker_and_groups()
    names = {group: name for name, group in groups.items()}
    own = {
        loss: (len(e["values"]), names.get(e.get("reduce_group"))) for loss, e in tracker.items()
    }
    gathered: list[Any] = [None] * stages.size()
    dist.all_gather_object(gathered, own, group=stages)
    return {loss: facts for stage in gathered for loss, facts in stage.items()}


def _fill_in(every: dict[str, Any]) -> None:
    import torch

    tracker, groups = _tracker_and_groups()
    if [name for name in tracker if name in every] != list(every) and acts(ID, SAID):
        for name, (length, group) in every.items():  # in one order everywhere, too
            zeros = torch.zeros(length, device=torch.cuda.current_device())
            tracker[name] = tracker.pop(name, {"values": zeros, "reduce_group": groups.get(group)})


FIX = Fix(
    id=ID,
    damage=Damage.HANG,
    symptom="Training hangs at the first log line if a pipeline stage has no MoE layer",
    example="At PP=2 with an MoE layer on the last stage only, and from 0.13 with multi-token "
    "prediction, track_moe_metrics hangs or aborts. It should log the loss.",
    checkpoints=NOT_INVOLVED,
    affected={"megatron-core": Releases("0.8", fixed_in="0.17", but=("0.12",))},
    requires="num_experts and pipeline_model_parallel_size > 1",
    triggers=[
        When(releases=Releases(fixed_in="0.12"), only_if="some pipeline stage has no MoE layer"),
        When("mtp_num_layers", only_if="some pipeline stage has no MoE layer"),
    ],
    targets=[
        Target(wrap_track, f"{MOE_UTILS}:track_moe_metrics(loss_scale)", innermost=True),
        Target(wrap_reduce, f"{MOE_UTILS}:reduce_aux_losses_tracker_across_ranks", innermost=True),
    ],
    report=f"{MEGATRON_LM}/issues/1444",
    upstream_commit="c7be214c67e84819fb9518eabc38d20ec7259655",
)
