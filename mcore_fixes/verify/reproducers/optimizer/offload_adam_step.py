"""Loads a state whose groups say step 100, takes two steps, and reads both devices' counts."""

from __future__ import annotations

from typing import Any

import torch

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

from .... import projects
from ....fixes.optimizer.offload_adam_step import OVERWRITES_THE_COUNT
from .. import _models
from .._common import plain
from . import _offloaded

RANKS = 1
RIGHT = [102, 102]
HAS_THE_FORMAT = not OVERWRITES_THE_COUNT.start_after(projects.version("megatron-core"))


def _count_as_fused_adam(optimizer: Any, *unused: object) -> None:
    """Without Transformer Engine and apex the GPU gets torch's Adam, which counts elsewhere."""
    for group in optimizer.param_groups:
        group["step"] = group.get("step", 0) + 1


def run() -> object:
    _, optimizer = _offloaded.build(_models.start(), is_precision_aware=True, fraction=0.5)
    optimizer.step()
    if HAS_THE_FORMAT:
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        template = optimizer.sharded_state_dict({}, is_loading=True, metadata=metadata)
        loaded: Any = dict_list_map_outplace(_unwrap, template)
    else:
        loaded = optimizer.state_dict()
    for group in loaded["optimizer"]["param_groups"]:
        group["step"] = 100
    optimizer.load_state_dict(loaded)

    for state in optimizer.optimizer.state.values():
        if "step" in state:  # one count for all is resume-adam-step's bug
            state["step"] = state["step"].clone()
    [on_host], on_gpu = optimizer.optimizer.cpu_optimizers, optimizer.optimizer.gpu_optimizer
    if isinstance(on_gpu, torch.optim.AdamW):
        on_gpu.register_step_pre_hook(_count_as_fused_adam)
    optimizer.step()
    optimizer.step()
    [host_state] = on_host.state.values()
    return [plain(host_state["step"]), plain(on_gpu.param_groups[0]["step"])]


def _unwrap(entry: Any) -> object:
    """What loading gives for a template's entry, if the checkpoint holds the same values."""
    return getattr(entry, "obj", getattr(entry, "data", entry))
