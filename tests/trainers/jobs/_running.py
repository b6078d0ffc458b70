"""What all jobs share. Import it first: it loads the plugin, and then the hardware's stand-ins.

A job imports its trainer once, and forks the ranks of each run from there. Its argument is a JSON
list of `Run`s. Its last line has each rank's outcome of each run.
"""

import hashlib
import json
import os
import sys
import tempfile
from functools import partial

import torch

import mcore_fixes
from mcore_fixes.ranks.joining import join_process_group
from mcore_fixes.ranks.launch import VALUE, launch
from mcore_fixes.ranks.placement import ON_GLOO, Placement

from . import Run, _hardware

os.environ.update(ON_GLOO, CUDA_DEVICE_MAX_CONNECTIONS="1")
_hardware.install()


def watch_steps():
    """Returns a list that gets the learning rate, gradient norm and weights of each step."""
    from megatron.core.optimizer import ChainedOptimizer

    steps, step = [], ChainedOptimizer.step

    def watched(self):
        lr = float(self.param_groups[0]["lr"])
        result = step(self)
        weights = hashlib.sha256()
        for group in self.param_groups:
            for parameter in group["params"]:
                weights.update(parameter.detach().flatten().view(torch.uint8).numpy())
        steps.append({"lr": lr, "norm": float(result[1]), "weights": weights.hexdigest()})
        return result

    ChainedOptimizer.step = watched
    return steps


def on_a_rank(train, run):
    from tools.oracle.resuming import start_manager

    rank = torch.distributed.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(run.ranks))
    with open(f"{run.folder}.log" if rank == 0 else os.devnull, "w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
    if "MCORE_FIXES_RECORD" in os.environ:
        os.environ["MCORE_FIXES_RECORD"] = f"{run.folder}-records"
    start_manager()
    steps = watch_steps()
    train(run)
    sys.stdout.flush()
    return {"steps": steps, "status": mcore_fixes.status()}


def main(train):
    outcomes = []
    for run in map(Run._make, json.loads(sys.argv[1])):
        with tempfile.TemporaryDirectory() as folder:
            seats = Placement().seats(run.ranks, folder)
            work = partial(on_a_rank, train, run)
            results = launch(partial(join_process_group, "gloo"), work, seats, deadline=300)
        if any(result.kind != VALUE for result in results):
            sys.exit(f"{run} failed: {[r.content for r in results if r.kind != VALUE]}")
        outcomes.append([result.content for result in results])
    print(json.dumps(outcomes))
