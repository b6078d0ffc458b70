"""Runs the schedule at CP=2, with one valid token on one rank and three on the other."""

from __future__ import annotations

import torch.distributed as dist

from .... import projects
from .. import Absent, _models

RANKS = 2
RIGHT = 2

if projects.minor(projects.version("megatron-core") or "1") < (0, 13):
    raise Absent("In this release the trainer's loss function sums over CP.")


def run() -> object:
    if dist.get_rank() == 0:
        microbatch = _models.Microbatch([8, 9, 9], loss_mask=[1, 0, 0])
    else:
        microbatch = _models.Microbatch([0, 0, 0], loss_mask=[1, 1, 1])
    return _models.mean_over_ranks(_models.masked_gradient(_models.start(cp=2), [microbatch]))
