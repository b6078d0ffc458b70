"""The benchmark's trainer: times one step of a model for each line on its standard input."""

from __future__ import annotations

import os
import sys
import time

from mcore_fixes.ranks.placement import ON_GLOO

from . import oracle
from .oracle.case import Case
from .oracle.options import case_of

MODELS = {"GPT": "tp+pp", "MoE": "sp+pp+ep+etp1+alltoall+expert-bias+z-loss"}


def serve(case: Case, requests: int) -> None:
    import torch

    from .oracle import building, training

    models, optimizer = building.build(case)
    is_first = torch.distributed.get_rank() == 0
    while True:
        goes_on = torch.tensor(len(os.read(requests, 1)) if is_first else 0)
        torch.distributed.all_reduce(goes_on)
        if not goes_on:
            return
        start = time.perf_counter()
        training.forward_and_backward(case, models, optimizer, 0)
        optimizer.step()
        torch.distributed.barrier()
        if is_first:
            print("\nseconds", time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    os.environ.update(ON_GLOO, TORCHDYNAMO_DISABLE="1")
    oracle.prepare("gloo")
    lines = os.dup(0)  # multiprocessing closes the ranks' own
    chosen = case_of(MODELS[sys.argv[1]]).with_(hidden_size=64, seq_length=32)
    oracle.on_ranks(chosen, lambda: serve(chosen, lines), deadline=3600)
