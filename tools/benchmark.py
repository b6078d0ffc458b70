"""Measure what the plugin costs: `./dev benchmark`. Prints the figures of docs/cost.md."""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from . import benchmark_check, counted_calls, timed_steps
from .check_patches import OFF, patched_copy
from .environments import Setup, setup_of

ROUNDS = 30
# Two whole imports differ by far more than 1%, so these time our part inside one. What torch and
# Megatron load in any case is loaded first, and counted as theirs.
SHARED = """
import gc, time
gc.set_threshold(700)  # Python's default, which the environments here raise
start = time.perf_counter()
import dataclasses, hashlib, importlib.metadata, inspect, logging, pathlib, pkgutil
import contextvars, fractions, packaging.version
"""
IMPORT_EARLY = f"""{SHARED}
before = time.perf_counter()
import mcore_fixes, wrapt.importer
spent = [time.perf_counter() - before]
def timed(module, notify=wrapt.importer.notify_module_loaded):
    before = time.perf_counter()
    notify(module)
    spent.append(time.perf_counter() - before)
wrapt.importer.notify_module_loaded = timed
import megatron.core
print([1e3 * spent[0], 1e3 * sum(spent[1:]), 1e3 * (time.perf_counter() - start - sum(spent))])
"""
IMPORT_LATE = f"""{SHARED}
import megatron.core
before = time.perf_counter()
import mcore_fixes
print([1e3 * (time.perf_counter() - before)])
"""
CALLS = """
import timeit, types, torch, mcore_fixes
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.tensor_parallel.mappings import _reduce
from megatron.core.transformer import TransformerConfig

torch.distributed.P2POp, torch.distributed.batch_isend_irecv = lambda *a: None, lambda ops: []
config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1, batch_p2p_sync=False)
config.pipeline_dtype, tensor = torch.float32, torch.ones(2, 2, 4)
this, group = object.__new__(P2PCommunicator), types.SimpleNamespace(size=lambda: 1)
vars(this).update(config=config, pp_group=None, prev_rank=0, next_rank=0)
send = lambda: this.send_forward_backward_recv_forward_backward(tensor, tensor, False, False, None)
calls = lambda: _reduce(tensor, group), send
print([1e3 * min(timeit.repeat(call, number=1000, repeat=200)) for call in calls])
"""


def measure(setup: Setup, *arguments: Any, **variables: Any) -> Any:
    done = setup.run(*arguments, **variables)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def medians(setup: Setup, code: str) -> list[float]:
    measure(setup, "-c", code)  # writes the bytecode
    return list(map(statistics.median, zip(*(measure(setup, "-c", code) for _ in range(5)))))


def print_step_times(setup: Setup, model: str, patched: Path) -> None:
    on_patches = {**setup.environment([patched]), **OFF}
    on_plugin = setup.environment()
    variants = {"patched": on_patches, "patched again": on_patches, "plugin": on_plugin}
    command = [str(setup.base.interpreter()), "-m", "tools.timed_steps", model]
    steps = timed_steps.take_turns(command, variants, ROUNDS)
    base = steps["patched"]
    print(f"a {model} step, patched: {1e3 * statistics.median(s.seconds for s in base):.0f} ms")
    for name, own in steps.items():
        ratio, error = timed_steps.compare_times(own, base)
        megabytes = own[-1].peak_bytes / 2**20
        print(f"  {name}: {ratio:.3f} +- {error:.3f} of that, and at most {megabytes:.0f} MB")


def main() -> None:
    setup = setup_of("megatron-core", "0.16.1")
    own, hooks, theirs = medians(setup, IMPORT_EARLY)
    [late] = medians(setup, IMPORT_LATE)
    print(f"import megatron.core {theirs:.0f} ms")
    print(f"import mcore_fixes {own:.0f} ms, and its hooks {hooks:.0f} ms")
    print(f"together {100 * (own + hooks) / theirs:.2f}%; a late import {late:.0f} ms")
    plain, wrapped = measure(setup, "-c", CALLS, **OFF), measure(setup, "-c", CALLS)
    for name, before, after in zip(("a _reduce call", "a pipeline exchange"), plain, wrapped):
        print(f"{name}: {before:.2f} us, and {after:.2f} us with the plugin")
    for model, calls in counted_calls.count_added_calls(setup).items():
        print(f"a {model} step: {calls:.0f} more Python calls on each rank")
    with tempfile.TemporaryDirectory() as folder:
        patched = patched_copy(setup.folders()[0], Path(folder, "patched"))
        for model in ("GPT", "MoE"):
            print_step_times(setup, model, patched)
    start = time.monotonic()
    summary = setup.run("-m", "mcore_fixes", "verify").stdout.splitlines()[-1]
    print(f"verify: {time.monotonic() - start:.0f} s for {summary}")
    benchmark_check.print_figures(setup)


if __name__ == "__main__":
    main()
