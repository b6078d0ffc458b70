"""Takes three steps with the distributed optimizer, loads its own state, and takes a fourth."""

from __future__ import annotations

from .... import projects
from .. import Absent, _models, _optimizers
from .._common import plain

RANKS = 1
RIGHT = 4

if projects.minor(projects.version("megatron-core") or "1") < (0, 10):
    raise Absent("This release's distributed optimizer refuses torch's Adam.")


def run() -> object:
    optimizer = _optimizers.build(_models.start(), [2, 2], sharded=True).optimizer
    for _ in range(3):
        _optimizers.step(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    _optimizers.step(optimizer)
    counters = [*optimizer.optimizer.state.values(), *optimizer.param_groups]  # torch's, and TE's
    return plain(next(each["step"] for each in counters if "step" in each))
