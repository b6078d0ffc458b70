"""Takes a step with overlapped copies, and watches whether the copies' stream is waited for."""

from __future__ import annotations

import importlib
from unittest import mock

import torch

from .... import projects
from ....standins import offloading
from .. import Absent
from .._common import on_device

if not projects.has_module(offloading.MODULE):
    raise Absent("This release cannot offload the optimizer.")

RANKS = 1
RIGHT = "waits"
NOTE = "It checks the order of the calls, and not the race itself."


def run() -> object:
    weight = torch.nn.Parameter(on_device([1, 2]))
    optimizer = importlib.import_module(offloading.MODULE).HybridDeviceOptimizer(
        [weight],
        offload_fraction=1,
        cpu_optimizer_cls=torch.optim.AdamW,
        gpu_optimizer_cls=torch.optim.AdamW,
        overlap_cpu_optimizer_d2h_h2d=True,
    )
    weight.grad = torch.ones_like(weight)
    with mock.patch.object(optimizer._h2d_stream, "record_event") as record_event:
        optimizer.step()
    return "waits" if record_event.return_value.wait.called else "does not wait"
