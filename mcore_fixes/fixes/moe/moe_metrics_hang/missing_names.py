"""Up to 0.11 nobody tells a stage without an MoE layer which losses the other stages all-reduce.

So the stages that have losses list them in the pipeline's store. A collective would not do, because
a trainer that has no router loss at all may be logging on one stage only.
"""

from __future__ import annotations

import json
import sys
import time
from typing import TYPE_CHECKING, Any, Dict

from ....engine.gate import never_raises, run_while_tracing, should_fix
from ..._backends import pipeline_store
from ..._upstream import PARALLEL_STATE
from .short_values import ID, MESSAGE

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

GROUP_NAMES = ("tensor_and_context_parallel", "context_parallel", "tensor_model_parallel")
# Keys in the pipeline's store: how many stages have losses, how many have listed them, the list.
HAVE_LOSSES, HAVE_LISTED, LOSSES = (f"mcore-fixes/{ID}/{key}" for key in ("have", "listed", "list"))
# In seconds. The first is for a stage that is known to have losses, and is still to log them. The
# second is waited once, for a stage that is still to compute its first loss.
PATIENCE, FIRST_PATIENCE = 60.0, 2.0

Tracker = Dict[str, Dict[str, Any]]  # Megatron's: by a loss's name, its values and groups


_done: set[tuple[object, str]] = set()  # by pipeline group: what is done only once


@run_while_tracing
def announce_losses() -> None:
    """In the forward pass, and so before any stage of a training step comes to log."""
    _announce_losses()


@never_raises(ID)
def _announce_losses() -> None:
    if _has_pipeline() and _is_first_time("announce"):
        pipeline_store().add(HAVE_LOSSES, 1)


def fill_in_missing_losses() -> None:
    import torch

    losses = _share_losses()
    if losses and should_fix(ID, MESSAGE):
        for name, length, group_name in losses:
            _get_tracker()[name] = {
                "values": torch.zeros(length, device=torch.cuda.current_device()),
                "reduce_group": _get_groups().get(group_name),
            }


@never_raises(ID)
def _share_losses() -> list[Any]:
    """List this stage's losses for the other stages, or if it has none, return their list."""
    if not _has_pipeline():
        return []
    store, tracker = pipeline_store(), _get_tracker()
    if tracker:
        group_names: dict[object, str] = {group: name for name, group in _get_groups().items()}
        losses = [
            (name, len(entry["values"]), group_names.get(entry.get("reduce_group")))
            for name, entry in tracker.items()
        ]
        if _is_first_time(f"list {losses}"):
            store.set(LOSSES, json.dumps(losses))
            store.add(HAVE_LISTED, 1)
        return []
    if not _wait_for(store, HAVE_LOSSES, FIRST_PATIENCE if _is_first_time("look") else 0):
        return []
    if not _wait_for(store, HAVE_LISTED, PATIENCE if _is_first_time("wait") else 0):
        return []  # the stages that have losses do not log them
    return list(json.loads(store.get(LOSSES)))


def _wait_for(store: Store, key: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not store.add(key, 0):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def _is_first_time(action: str) -> bool:
    from megatron.core import parallel_state

    key = parallel_state.get_pipeline_model_parallel_group(), action
    is_first = key not in _done
    _done.add(key)
    return is_first


def _has_pipeline() -> bool:
    from megatron.core import parallel_state

    is_initialized = parallel_state.model_parallel_is_initialized()
    return bool(is_initialized and parallel_state.get_pipeline_model_parallel_world_size() > 1)


def _get_tracker() -> Tracker:
    tracker: Tracker = sys.modules[PARALLEL_STATE].get_moe_layer_wise_logging_tracker()
    return tracker


def _get_groups() -> dict[str, ProcessGroup]:
    return {
        name: getattr(sys.modules[PARALLEL_STATE], f"get_{name}_group")() for name in GROUP_NAMES
    }
