"""What recording and `check` cost. `./dev benchmark` prints these figures too."""

from __future__ import annotations

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from mcore_fixes.record import files

from . import made_up_records as records
from .environments import ROOT, Setup, setup_of

TENSORS, TP = 300, 8
SKETCHING = """
import json, resource, sys, timeit, torch
from mcore_fixes.record.sketching import Block, sketch
torch.set_num_threads(1)
shape, dtype = json.loads(sys.argv[1]), getattr(torch, sys.argv[2])
tensor = torch.empty(shape, dtype=dtype).normal_()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
calls = lambda: sketch(Block("w", [0] * len(shape), shape), tensor.view(-1)), tensor.norm
ours, norm = (min(timeit.repeat(call, number=1, repeat=3)) for call in calls)
after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print([ours / norm, 1e3 * ours, (after - before) / 1024])
"""
CHECKING = """
import resource, sys, time
from mcore_fixes.cli import main
start = time.perf_counter()
assert main(["check", sys.argv[1]]) == 0
print([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])
"""


def write_job(folder: Path, ranks: int) -> None:
    """Two steps at TP=8, where the distributed optimizer gives each rank a part of each shard."""
    replicas = ranks // TP
    fields = {"world_size": ranks, "layout": {"TP": TP, "DP": replicas}}
    for step in (1, 2):
        held = [records.replicated(f"decoder.layers.{n}.weight", step=step) for n in range(TENSORS)]
        sketches = records.pack(held)
        for rank in range(ranks):
            place: dict[str, Any] = {
                "whole_shape": [TP * replicas, 8],
                "shape": [replicas, 8],
                "owned": 8,
            }
            place.update(offset=[rank % TP * replicas, 0], first_rank=rank % TP)
            own = [each._replace(shard=each.shard._replace(**place)) for each in held]
            header = records.make_header(own, step, norm=math.sqrt(TENSORS * ranks), **fields)
            files.write(folder / files.name_of(0, step, rank), header, sketches)


def print_figures(setup: Setup) -> None:
    for shape, dtype in [
        ([4096, 4096], "float32"),
        ([4096, 4096], "bfloat16"),
        ([131072, 4096], "float32"),
        ([64, 2**20], "float32"),
        ([4096], "float32"),
    ]:
        output = setup.run("-c", SKETCHING, json.dumps(shape), dtype).stdout
        ratio, milliseconds, megabytes = json.loads(output)
        print(f"{shape} {dtype}: {milliseconds:.1f} ms, {ratio:.1f} norms, {megabytes:.0f} MB more")
    for ranks in (256, 1024):
        with tempfile.TemporaryDirectory() as folder:
            write_job(Path(folder), ranks)
            size = next(Path(folder).iterdir()).stat().st_size / TENSORS
            command = [sys.executable, "-c", CHECKING, folder]
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
        seconds, megabytes = json.loads(done.stdout.splitlines()[-1])
        print(f"check of {ranks} ranks: {seconds:.1f} s, {megabytes:.0f} MB; {size:.0f} B a shard")


if __name__ == "__main__":
    print_figures(setup_of("megatron-core", "0.16.1"))
