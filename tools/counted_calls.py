"""The Python calls that the plugin adds to a step: a cost that no noise can hide.

    python -m tools.counted_calls

prints the calls of one step of each benchmark model, summed over its ranks.
"""

from __future__ import annotations

import gc
import json
import os
import sys
from functools import partial

from mcore_fixes.ranks.placement import ON_GLOO

from . import oracle
from .environments import Setup
from .oracle.case import Case
from .timed_steps import MODELS

NAMES = ("GPT", "MoE")


def count_added_calls(setup: Setup) -> dict[str, float]:
    """By model, as a mean over its ranks. It includes what the plugin's code calls in torch."""

    def count(disabled: str) -> dict[str, int]:
        done = setup.run("-m", __name__, MCORE_FIXES_DISABLE=disabled)
        if done.returncode:
            raise RuntimeError(done.stderr[-3000:])
        counts: dict[str, int] = json.loads(done.stdout.splitlines()[-1])
        return counts

    with_plugin, without = count(""), count("all")
    return {n: (with_plugin[n] - without[n]) / MODELS[n].world_size for n in NAMES}


def _count_third_step(case: Case) -> int:
    from .oracle import building, training

    models, optimizer = building.build(case)
    gc.disable()  # or finalizers would be counted
    events: list[str] = []
    for step in range(3):
        sys.setprofile((lambda frame, event, argument: events.append(event)) if step == 2 else None)
        training.forward_and_backward(case, models, optimizer, step)
        optimizer.step()
    sys.setprofile(None)
    return events.count("call")


def main() -> None:
    os.environ.update(ON_GLOO, TORCHDYNAMO_DISABLE="1")
    oracle.prepare("gloo")
    results = {n: oracle.on_ranks(MODELS[n], partial(_count_third_step, MODELS[n])) for n in NAMES}
    print("\n" + json.dumps({n: sum(rank.content for rank in results[n]) for n in NAMES}))


if __name__ == "__main__":
    main()
