"""What recording and `check` cost. `./dev benchmark` prints these figures too."""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from mcore_fixes.record import files

from . import made_up_records as records
from . import timed_steps
from .conversions import Case, checker
from .environments import BRIDGE, ROOT, Setup, setup_of

TENSORS, TP, LAYERS, RANKS = 300, 8, 8, 10_240
EXPERT_TENSORS = 20_000
ROUNDS = 5
CHECKING = """
import resource, sys, time
from mcore_fixes.cli import main
start = time.perf_counter()
assert main(["check", sys.argv[1]]) == 0
print([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024])
"""
WITH_PEAK_MEMORY = """
import re, sys, threading, time
start, sizes = time.perf_counter(), []
def watch():
    while not time.sleep(0.02):
        sizes.append(int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
threading.Thread(target=watch, daemon=True).start()
from mcore_fixes.cli import main
assert main(sys.argv[1:]) == 0
print(f"{time.perf_counter() - start:.0f} s, {max(sizes) / 1024:.0f} MB")
"""


def write_job(folder: Path, ranks: int) -> None:
    """Two steps at TP=8, where the distributed optimizer gives each rank a part of each shard."""
    replicas = ranks // TP
    passes = files.FORWARD, files.BACKWARD
    blocks = [(f"decoder.layers.{n}.mlp", which, 0) for n in range(2 * LAYERS) for which in passes]
    entries = {
        "blocks.totals": np.ones((len(blocks), 3)),
        "blocks.weighted": np.ones((len(blocks), 64), np.float32),
        "blocks.sketch": np.ones((len(blocks), len(files.SHARPNESSES), 128), np.float32),
    }
    fields = {"world_size": ranks, "layout": {"TP": TP, "DP": replicas}, "blocks": blocks}
    for step, tp_rank in ((step, rank) for step in (1, 2) for rank in range(TP)):
        place = {
            "whole_shape": (ranks, 8),
            "shape": (replicas, 8),
            "offset": (tp_rank * replicas, 0),
        }
        held = [records.replicated(f"decoder.layers.{n}.w", step, **place) for n in range(TENSORS)]
        parts = np.array([(index, tp_rank, 8) for index in range(TENSORS)])
        own = {**entries, "gradient.parts": parts, "update.parts": parts}
        norm = math.sqrt(TENSORS * ranks)
        path = records.write(folder, step, tp_rank, held, entries=own, norm=norm, **fields)
        for rank in range(tp_rank + TP, ranks, TP):  # links, or they would take 7 GB
            os.link(path, folder / files.name_of(0, step, rank))


def print_step_times(setup: Setup) -> None:
    with tempfile.TemporaryDirectory() as folder:
        plain = setup.environment()
        recording = {**plain, "MCORE_FIXES_RECORD": folder}
        variants = {
            "plain": plain,
            "recorded": {**recording, "MCORE_FIXES_RECORD_STEPS": "1-100"},
            "between recorded ones": {**recording, "MCORE_FIXES_RECORD_STEPS": "every:1000"},
        }
        command = [str(setup.base.interpreter()), "-m", "tools.timed_steps", "SmolLM2"]
        steps = timed_steps.take_turns(command, variants, ROUNDS)
        size = next(Path(folder).iterdir()).stat().st_size
    seconds = statistics.median(each.seconds for each in steps["plain"])
    print(f"a step of SmolLM2: {seconds:.2f} s, and {size / 1000:.0f} kB of records")
    for name, own in steps.items():
        ratio, error = timed_steps.compare_times(own, steps["plain"])
        megabytes = own[-1].peak_bytes / 2**20
        print(f"  {name}: {ratio:.2f} +- {error:.2f} of that, and at most {megabytes:.0f} MB")


def print_against_hf() -> None:
    """Memory is sampled, since the peak that the kernel keeps counts mapped files too."""
    with tempfile.TemporaryDirectory() as folder, checker(Path(folder)) as check:
        for layers, fields in ((6, {"num_hidden_layers": 6}), (30, {})):
            run = check(
                Case(
                    "pretrained", original=fields, length=256, activations=f"{(layers + 1) / 700}GB"
                )
            )
            arguments = "check", run["records"], "--against-hf", run["original"]
            done = setup_of(BRIDGE, "0.8.0").run("-c", WITH_PEAK_MEMORY, *arguments)
            print(run["remarks"][-1], f"With {layers} layers:", done.stdout.splitlines()[-1])


def print_figures(setup: Setup) -> None:
    print_step_times(setup)
    done = setup.run("-m", "tools.counted_operations", EXPERT_TENSORS)
    print(f"recording {EXPERT_TENSORS} expert tensors:", done.stdout.splitlines()[-1], "operations")
    with tempfile.TemporaryDirectory() as folder:
        write_job(Path(folder), RANKS)
        command = [sys.executable, "-c", CHECKING, folder]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    seconds, megabytes = json.loads(done.stdout.splitlines()[-1])
    print(f"check of {RANKS} ranks: {seconds:.0f} s, {megabytes:.0f} MB")
    print_against_hf()


if __name__ == "__main__":
    print_figures(setup_of("megatron-core", "0.16.1"))
