"""Saves an optimizer and its scheduler, and resumes at another rate with the override."""

from __future__ import annotations

import copy
import importlib
from typing import Any

from .... import projects
from .. import Absent, _models, _optimizers
from .._common import plain

RANKS = 1
RIGHT = 1
SCHEDULER = "megatron.core.optimizer_param_scheduler"

if not projects.has_module(SCHEDULER):
    raise Absent("this release has no scheduler")
scheduler_type = importlib.import_module(SCHEDULER).OptimizerParamScheduler


def run() -> Any:
    config = _models.start()

    def build(lr: int) -> Any:
        optimizer = _optimizers.build(config, [2], sharded=False, lr=lr)[1]
        rates, decay = (0, lr, 0, 0, 10, "constant"), (0.1, 0.1, 10, "constant")
        return optimizer, scheduler_type(optimizer, *rates, *decay, False, True)

    saved, resumed = [copy.deepcopy(each.state_dict()) for each in build(6)], build(1)
    try:
        for each, state in zip(resumed, saved):
            each.load_state_dict(state)
    except ValueError:
        return "raises"
    return plain(resumed[0].param_groups[0]["lr"])
