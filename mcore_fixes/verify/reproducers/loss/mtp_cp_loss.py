"""Takes MTP's gradient at CP=2, with one target on one rank and three on the other."""

from __future__ import annotations

import torch.distributed as dist

from .. import _models, _mtp

RANKS = 2
RIGHT = 2

_mtp.load_module("cp_group")


def run() -> object:
    # The ranks hold tokens 0, 1, 6, 7 and 2, 3, 4, 5. A target is valid if the next token is.
    if dist.get_rank() == 0:
        values, mask = [8, 9, 9, 9], [0, 1, 0, 0]
    else:
        values, mask = [0, 0, 0, 9], [0, 1, 1, 1]
    return _models.mean_over_ranks(_mtp.gradient(_models.start(cp=2), values, mask))
