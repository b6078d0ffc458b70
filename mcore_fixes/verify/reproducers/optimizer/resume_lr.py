"""Saves an optimizer and its scheduler, and resumes with another max_lr and the override."""

from __future__ import annotations

import copy
import importlib
from typing import Any

from megatron.core.optimizer import MegatronOptimizer
from megatron.core.transformer import TransformerConfig

from .... import projects
from .. import Absent, _models, _optimizers
from .._common import plain

RANKS = 1
RIGHT = 1
SCHEDULER = "megatron.core.optimizer_param_scheduler"

if not projects.has_module(SCHEDULER):
    raise Absent("This release has no scheduler.")
scheduler_type = importlib.import_module(SCHEDULER).OptimizerParamScheduler


def build(config: TransformerConfig, lr: int) -> tuple[MegatronOptimizer, Any]:
    optimizer = _optimizers.build(config, [2], sharded=False, lr=lr).optimizer
    scheduler = scheduler_type(
        optimizer,
        init_lr=0,
        max_lr=lr,
        min_lr=0,
        lr_warmup_steps=0,
        lr_decay_steps=10,
        lr_decay_style="constant",
        start_wd=0.1,
        end_wd=0.1,
        wd_incr_steps=10,
        wd_incr_style="constant",
        use_checkpoint_opt_param_scheduler=False,
        override_opt_param_scheduler=True,
    )
    return optimizer, scheduler


def run() -> object:
    config = _models.start()
    optimizer, scheduler = build(config, lr=6)
    saved_optimizer = copy.deepcopy(optimizer.state_dict())
    saved_scheduler = copy.deepcopy(scheduler.state_dict())

    optimizer, scheduler = build(config, lr=1)
    try:
        optimizer.load_state_dict(saved_optimizer)
        scheduler.load_state_dict(saved_scheduler)
    except ValueError:
        return "raises"
    return plain(optimizer.param_groups[0]["lr"])
