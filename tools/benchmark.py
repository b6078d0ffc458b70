"""Measure what the plugin costs: `python -m tools.benchmark`. Prints the table of docs/cost.md."""

from __future__ import annotations

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from .check_patches import patched_copy
from .environments import TORCH_2_13, TORCH_2_13_OLD_PYTHON, Setup, setup_of

IMPORT_ALONE = """
import os, time, wrapt
resident = lambda: int(open('/proc/self/statm').read().split()[1]) * os.sysconf('SC_PAGE_SIZE')
memory, start = resident(), time.perf_counter()
import mcore_fixes
print([1e3 * (time.perf_counter() - start), (resident() - memory) / 1e6])
"""
# Two whole imports differ by far more than 1%, so this times our hooks inside one.
IMPORT_EARLY = """
import time, mcore_fixes
from mcore_fixes import hooks
patch, spent = hooks._patch, []
def timed(*args, **kwargs):
    start = time.perf_counter()
    patch(*args, **kwargs)
    spent.append(time.perf_counter() - start)
hooks._patch, start = timed, time.perf_counter()
import megatron.core
print([1e3 * sum(spent), 100 * sum(spent) / (time.perf_counter() - start)])
"""
IMPORT_LATE = """
import time, wrapt
start = time.perf_counter()
import megatron.core
middle = time.perf_counter()
import mcore_fixes
spent = time.perf_counter() - middle
print([1e3 * spent, 100 * spent / (middle - start)])
"""


def measure(setup: Setup, *arguments: Any) -> Any:
    done = setup.run(*arguments)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def medians(setup: Setup, code: str, runs: int) -> list[float]:
    measure(setup, "-c", code)  # writes the bytecode
    return list(map(statistics.median, zip(*(measure(setup, "-c", code) for _ in range(runs)))))


def main() -> None:
    setup = setup_of("megatron-core", "0.16.1")
    for name, base in (("the newest wrapt", TORCH_2_13), ("wrapt 1.17", TORCH_2_13_OLD_PYTHON)):
        took, memory = medians(Setup(base), IMPORT_ALONE, 41)
        print(f"import mcore_fixes, beyond {name}: {took:.1f} ms, {memory:.2f} MB")
    for name, code in (("hooks in", IMPORT_EARLY), ("a late import after", IMPORT_LATE)):
        took, share = medians(setup, code, 5)
        print(f"{name} import megatron.core: {took:.0f} ms, {share:.2f}% of that import")
    with tempfile.TemporaryDirectory() as folder:
        patched = patched_copy(setup.folders()[0], Path(folder, "patched"))
        for what, figures in measure(setup, "-m", "tools.side_by_side", patched).items():
            print(f"{what}: " + ", ".join(f"{name} {value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
