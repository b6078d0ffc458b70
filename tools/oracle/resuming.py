"""Saving and loading a real distributed checkpoint of the models and their optimizer."""

from __future__ import annotations

import importlib
import multiprocessing
from typing import Any

import torch

from mcore_fixes import projects
from mcore_fixes.fixes.checkpoint.checkpoint_writer_hang.dead_writers import WRITER
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from . import weights
from .case import Case


def _state(
    case: Case, models: list[DistributedDataParallel], optimizer: MegatronOptimizer, **loading: bool
) -> dict[str, object]:
    kind = "fully_reshardable" if case.resume_in_another_layout else "dp_reshardable"
    if not hasattr(DistributedOptimizer, f"sharded_param_state_{kind}"):  # 0.14
        kind = "fully_sharded_model_space"
    metadata = {**weights.metadata(), "distrib_optim_sharding_type": kind}
    metadata["chained_optim_avoid_prefix"] = True  # as Megatron-LM sets it
    of_models = {
        f"chunk{index}": weights.bare(model).sharded_state_dict(metadata=metadata)
        for index, model in enumerate(models)
    }
    of_optimizer = optimizer.sharded_state_dict(of_models, metadata=metadata, **loading)
    return {**of_models, "optimizer": of_optimizer}


def start_manager() -> None:
    """Before 0.20 Megatron would spawn it, which is slow."""
    if projects.has_module(WRITER):
        queue = multiprocessing.get_context("fork").Manager().Queue()
        vars(importlib.import_module(WRITER))["_results_queue"] = queue


def save(
    case: Case, models: list[DistributedDataParallel], optimizer: MegatronOptimizer, folder: str
) -> None:
    start_manager()
    state = _state(case, models, optimizer)
    # The step count of torch's Adam. On torch 2.16, 0.21 cannot unpickle a tensor there.
    dict_list_map_inplace(lambda x: x.item() if torch.is_tensor(x) else x, state["optimizer"])
    dist_checkpointing.save(state, folder)
    torch.distributed.barrier()


def load(
    case: Case, models: list[DistributedDataParallel], optimizer: MegatronOptimizer, folder: str
) -> None:
    loaded: Any = dist_checkpointing.load(_state(case, models, optimizer, is_loading=True), folder)
    for index, model in enumerate(models):
        weights.bare(model).load_state_dict(loaded[f"chunk{index}"])
    for part in optimizer.chained_optimizers:
        if hasattr(part, "_set_main_param_and_optimizer_states"):
            _tolerate_steps(part)
    with torch.no_grad():  # or one format fails to copy into fp32 parameters
        optimizer.load_state_dict(loaded["optimizer"])


def _tolerate_steps(optimizer: MegatronOptimizer) -> None:
    """torch's Adam counts steps by parameter, which the reshardable format does not expect."""
    set_states = optimizer._set_main_param_and_optimizer_states

    def with_own_step(parameter: torch.Tensor, tensors: dict[str, torch.Tensor]) -> None:
        own = optimizer._get_main_param_and_optimizer_states(parameter)
        set_states(parameter, {**{k: v for k, v in own.items() if k == "step"}, **tensors})

    optimizer._set_main_param_and_optimizer_states = with_own_step
