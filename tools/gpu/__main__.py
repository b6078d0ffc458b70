"""Prove the fixes on NCCL, and measure check's noise and the cost of a step on a GPU.

    python -m tools.gpu --out DIR [ID ...] [--deadline SECONDS]
    python -m tools.gpu --out DIR --models [CASE ...]
    python -m tools.gpu --merge DIR

It needs torch, megatron-core, pytest and wrapt, and no network. With fewer GPUs than ranks, the
ranks share them. Each result goes into DIR as soon as it is measured, and --merge brings DIR into
the docs. Fixes that have no result there go first, so a second run takes up what was cut off.
"""

from __future__ import annotations

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple

from mcore_fixes import projects
from mcore_fixes.engine import registry
from mcore_fixes.ranks import placement

from .. import environments, on_ranks
from . import merging, models, proofs
from .folder import LOG, Folder


class Task(NamedTuple):
    name: str
    passes: Callable[[], bool]

    def run(self) -> bool:
        try:
            return self.passes()
        except TimeoutError:
            print(f"{self.name}: not finished by the deadline", flush=True)
        except (ValueError, OSError, RuntimeError) as error:
            print(f"{self.name}: gave no result ({error!r}); see {LOG}", flush=True)
        return False


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("fixes", nargs="*", type=environments.fix, metavar="ID")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--out", type=Path, metavar="DIR", help="for the results and the log")
    action.add_argument("--merge", type=Path, metavar="DIR", help="bring a run into the docs")
    parser.add_argument("--deadline", type=float, default=570, help="for all of it (default: 570)")
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 1) // on_ranks.RANKS, 1))
    parser.add_argument("--models", nargs="*", metavar="CASE", help="default: the known cases")
    parser.add_argument("--rehearse", action="store_true", help="on gloo")
    return parser.parse_args()


def describe_machine() -> dict[str, Any]:
    import torch

    return {
        "gpu": torch.cuda.get_device_name(),
        "gpus": torch.cuda.device_count(),
        "torch": str(torch.__version__),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        "transformer_engine": projects.version("transformer-engine"),
    }


def plan_models(names: list[str], backend: str, folder: Folder) -> list[Task]:
    tasks = []
    for name in names:
        if reason := models.explain_skip(name, backend):
            print(f"Skipping {reason}.")
        else:
            tasks.append(Task(name, partial(models.compare_with_one_rank, name, backend, folder)))
    return tasks


def plan(arguments: argparse.Namespace, backend: str, folder: Folder) -> list[list[Task]]:
    """The stages, in their order. The tasks of one stage run side by side."""
    if arguments.models is not None:
        return [plan_models(arguments.models or models.list_known_cases(), backend, folder)]
    fixes = arguments.fixes or list(registry.fixes().values())
    for reason in proofs.explain_skips(fixes):
        print(f"Skipping {reason}.")
    if not models.has_te():
        print("Skipping the tests' cases for Transformer Engine, because it is not installed.")
    tasks = [
        Task(case.fix.id, partial(proofs.prove, case, backend, folder))
        for case in proofs.choose(fixes)
    ]
    if arguments.fixes:
        return [tasks]
    return [
        [task for task in tasks if task.name in proofs.FIRST],
        plan_models(models.list_noise_cases(), backend, folder),
        [Task("the cost of a step", partial(models.measure_cost, backend, folder))],
        [task for task in tasks if task.name not in proofs.FIRST],
    ]


def main() -> int:
    arguments = parse_arguments()
    if arguments.merge:
        merging.merge(arguments.merge)
        return 0
    if projects.folder("megatron-core") is None:
        sys.exit("megatron-core is not installed. Install its wheel, or put it on PYTHONPATH.")
    backend = "gloo" if arguments.rehearse else "nccl"
    try:
        where = placement.Placement(backend, on_ranks.RANKS)
    except placement.NoBackend as error:
        sys.exit(str(error))
    machine = {} if arguments.rehearse else describe_machine()
    folder = Folder(arguments.out, arguments.deadline, machine)
    print(projects.describe_versions(projects.installed()), "on", backend, machine or "")
    print(where.remark or "Each rank has its own device.", flush=True)

    passed: list[bool] = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for stage in plan(arguments, backend, folder):
            passed += pool.map(Task.run, stage)
    print(f"{sum(passed)} passed, {len(passed) - sum(passed)} failed")
    return int(not passed or not all(passed))


if __name__ == "__main__":
    sys.exit(main())
