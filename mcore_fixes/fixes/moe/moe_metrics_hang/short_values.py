"""From 0.13, with MTP, a stage without an MoE layer brings too short a tensor. We pad it."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any

from ....engine.gate import never_raises, should_fix
from ....fix import Function
from ..._calls import Arguments, during, parameter_names
from .._router import MOE_UTILS

ID = "moe-metrics-hang"
MESSAGE = (
    "This pipeline stage lacks the MoE losses that the other stages all-reduce for logging, which "
    "would hang the job. The fix fills them in with zeros."
)


# Of the values on the stages that have MoE layers.
_length: ContextVar[int] = ContextVar(ID, default=0)


def wrap_track(original: Function) -> Function:
    names = parameter_names(original)

    def track_moe_metrics(*args: Any, **kwargs: Any) -> Any:
        with during(_length, _find_length_with_mtp(Arguments(names, args, kwargs)) or 0):
            return original(*args, **kwargs)

    return track_moe_metrics


@never_raises(ID)
def _find_length_with_mtp(arguments: Arguments) -> int:
    if arguments.get("force_initialize") and arguments.get("mtp_num_layers"):
        return int(arguments.get("num_layers") + arguments.get("mtp_num_layers"))
    return 0


def pad_short_values() -> None:
    import torch

    if not _length.get():
        return
    for entry in sys.modules[MOE_UTILS].get_moe_layer_wise_logging_tracker().values():
        missing = _length.get() - len(entry["values"])
        if missing > 0 and should_fix(ID, MESSAGE):
            entry["values"] = torch.nn.functional.pad(entry["values"], (0, missing))
