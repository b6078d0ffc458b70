"""Timing steps side by side.

    python -m tools.timed_steps MODEL [BACKEND]

is a trainer that takes one step for each line on its standard input.
"""

from __future__ import annotations

import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from typing import Any, Mapping, NamedTuple, Sequence

from mcore_fixes.ranks.placement import ON_GLOO

from . import oracle
from .environments import ROOT
from .oracle.case import Case
from .oracle.options import case_of

WARM_UP = 3  # rounds
_TINY = {"hidden_size": 64, "seq_length": 32}
MODELS = {
    "GPT": case_of("tp+pp").with_(**_TINY),
    "MoE": case_of("sp+pp+ep+etp1+alltoall+expert-bias+z-loss").with_(**_TINY),
    "SmolLM2": case_of("pretrained+bf16"),
    "one GPU": case_of("bf16+swiglu+rmsnorm+dist-opt+usual-adam").with_(
        num_layers=8,
        hidden_size=1024,
        ffn_hidden_size=2816,
        num_attention_heads=16,
        kv_channels=64,
        add_bias_linear=False,
        vocab_size=32000,
        seq_length=1024,
        micro_batch_size=4,
    ),
}


class TimedStep(NamedTuple):
    seconds: float
    peak_bytes: float  # of the first rank so far: on its GPU, or else of its process


def take_turns(
    command: Sequence[str], environments: Mapping[str, Mapping[str, str]], rounds: int
) -> dict[str, list[TimedStep]]:
    """A trainer for each environment. A random order makes the machine's load hit all alike."""
    steps: dict[str, list[TimedStep]] = {name: [] for name in environments}
    with ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        trainers: Any = {
            name: stack.enter_context(subprocess.Popen(command, env=env, cwd=ROOT, **pipes))
            for name, env in environments.items()
        }
        for number in range(WARM_UP + rounds):
            for name in random.Random(number).sample(list(trainers), len(trainers)):
                trainers[name].stdin.write(b"\n")
                trainers[name].stdin.flush()
                answers = (line for line in trainers[name].stdout if line.startswith(b"step took"))
                answer = next(answers, None)
                if answer is None:
                    errors.seek(0)
                    raise RuntimeError(f"The trainer {name!r} ended:\n{errors.read()[-2000:]}")
                steps[name].append(TimedStep(*map(float, answer.split()[2:])))
    return {name: own[WARM_UP:] for name, own in steps.items()}


def compare_times(steps: Sequence[TimedStep], base: Sequence[TimedStep]) -> tuple[float, float]:
    """The geometric mean of the rounds' ratios, and two standard errors."""
    ratios = [step.seconds / other.seconds for step, other in zip(steps, base)]
    return statistics.geometric_mean(ratios), 2 * statistics.stdev(ratios) / len(ratios) ** 0.5


def serve(case: Case, requests_path: str) -> None:
    import torch

    from .oracle import building, training

    models, optimizer = building.build(case)
    is_first = torch.distributed.get_rank() == 0
    requests = os.open(requests_path, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(requests, True)
    while True:
        goes_on = torch.tensor(len(os.read(requests, 1)) if is_first else 0).cuda()
        torch.distributed.all_reduce(goes_on)
        if not goes_on:
            return
        start = time.perf_counter()
        training.forward_and_backward(case, models, optimizer, 0)
        optimizer.step()
        torch.distributed.all_reduce(goes_on)  # to wait for the other ranks
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        if torch.cuda.is_available():
            peak_bytes = torch.cuda.max_memory_allocated()
        else:
            peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if is_first:
            print("\nstep took", seconds, peak_bytes, flush=True)


def main(model: str, backend: str = "gloo") -> None:
    os.environ.update(ON_GLOO if backend == "gloo" else {}, TORCHDYNAMO_DISABLE="1")
    if backend == "gloo":
        oracle.prepare(backend)
    # multiprocessing closes the ranks' own standard input, so they open ours.
    work = partial(serve, MODELS[model], f"/proc/{os.getpid()}/fd/0")
    oracle.on_ranks(MODELS[model], work, backend, deadline=3600)


if __name__ == "__main__":
    main(*sys.argv[1:])
