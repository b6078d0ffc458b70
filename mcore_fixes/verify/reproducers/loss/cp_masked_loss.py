"""Runs the schedule at CP=2, with one valid token on one rank and three on the other."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from .... import projects
from .. import Absent, _models

RANKS = 2
RIGHT = 2

if projects.minor(projects.version("megatron-core") or "1") < (0, 13):
    raise Absent("in this release the trainer's loss function sums over CP")


def run() -> Any:
    microbatch = [([8, 9, 9], [1, 0, 0]), ([0, 0, 0], [1, 1, 1])][dist.get_rank()]
    return _models.mean_over_ranks(_models.masked_gradient(_models.start(cp=2), [microbatch]))
