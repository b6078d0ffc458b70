"""Run `verify` and the upstream-style tests on NCCL, with the packages of this very Python.

    python -m tools.gpu [ID ...] [--deadline SECONDS]
    python -m tools.gpu --models [CASE ...]

It needs torch, megatron-core, pytest and wrapt, and no network. With fewer GPUs than ranks, the
ranks share them. Each fix's cell goes into docs/results.json as soon as it is measured, and fixes
without one go first, so a second run takes up what the deadline cut off.

With --models it runs the oracle's whole models instead, on Transformer Engine's own kernels.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mcore_fixes import projects, verify
from mcore_fixes.bundle import export
from mcore_fixes.engine import registry
from mcore_fixes.fix import Fix
from mcore_fixes.ranks import placement

from . import docs, environments, on_ranks, results
from .oracle import known_cases


def python(arguments: list[Any], end: float, log: Path) -> str:
    """What it printed. At `end` it is stopped, with all that it has started."""
    if time.monotonic() >= end:
        raise TimeoutError
    command = [sys.executable, "-m", *map(str, arguments)]
    with open(log, "a") as errors, subprocess.Popen(
        command,
        cwd=environments.ROOT,
        env={**os.environ, "MCORE_FIXES_ENABLE": "all"},
        stdout=subprocess.PIPE,
        stderr=errors,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            printed = process.communicate(timeout=end - time.monotonic())[0]
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        errors.write(printed)
        return printed


def measure(fix: Fix, project: str, backend: str, end: float, log: Path) -> dict[str, Any]:
    arguments = ["mcore_fixes", "verify", fix.id, "--json", "--verbose", "--backend", backend]
    rows = json.loads(python([*arguments, "--deadline", 60], end, log))["results"]
    row = next(row for row in rows if row["project"] == project)
    cell: dict[str, Any] = {key: row[key] for key in ("verdict", "without_fix")}
    if row["with_fix"]:
        report = log.with_suffix(".json")
        where = "--nccl" if backend == "nccl" else "--spawn"
        python(["tools.on_ranks", where, "--report", report, export.test_of(fix)], end, log)
        [outcome] = json.loads(report.read_text()).values()
        cell["tests"] = [outcome.get(kind, 0) for kind in ("passed", "skipped")]
        cell["failures"] = outcome.get("failures", [])
    return cell


def check_model(name: str, backend: str, end: float, logs: Path) -> bool:
    try:
        verdict = json.loads(python(["tools.oracle", backend, name], end, logs / f"{name}.log"))
    except TimeoutError:
        verdict = {"kind": "not finished by the deadline"}
    except ValueError:
        verdict = {"kind": "gave no result; see its log"}
    print(f"{name}: {verdict}", flush=True)
    return bool(verdict["kind"] == "agrees")


def summarize(passed: list[bool]) -> int:
    print(f"{sum(passed)} passed, {len(passed) - sum(passed)} failed")
    return int(not passed or not all(passed))


def hardware() -> dict[str, Any]:
    import torch

    return {
        "gpu": torch.cuda.get_device_name(),
        "gpus": torch.cuda.device_count(),
        "torch": str(torch.__version__),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("fixes", nargs="*", type=environments.fix, metavar="ID")
    parser.add_argument("--deadline", type=float, default=570, help="for all of it (default: 570)")
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 1) // on_ranks.RANKS, 1))
    parser.add_argument("--models", nargs="*", metavar="CASE", help="default: the known cases")
    parser.add_argument("--logs", type=Path, help="the folder for each fix's output")
    parser.add_argument("--rehearse", action="store_true", help="on gloo, and record nothing")
    arguments = parser.parse_args()
    end, backend = time.monotonic() + arguments.deadline, "gloo" if arguments.rehearse else "nccl"
    try:
        where = placement.Placement(backend, on_ranks.RANKS)
    except placement.NoBackend as error:
        sys.exit(str(error))
    machine = {} if arguments.rehearse else hardware()
    logs = arguments.logs or Path(tempfile.mkdtemp(prefix="mcore-fixes-gpu-"))
    logs.mkdir(parents=True, exist_ok=True)
    print(backend, machine, where.remark or "", f"Output is in {logs}.", flush=True)

    if arguments.models is not None:
        has_te = projects.folder("transformer-engine") is not None
        names = arguments.models or list(known_cases.WITH_TE if has_te else known_cases.LOCAL_SPEC)
        with ThreadPoolExecutor(arguments.jobs) as pool:
            return summarize(list(pool.map(lambda n: check_model(n, backend, end, logs), names)))

    def release(project: str) -> str:
        return f"{project}=={(projects.version(project) or '').partition('+')[0]}"

    def run(case: tuple[Fix, str]) -> bool:
        fix, project = case
        try:
            cell = measure(fix, project, backend, end, logs / f"{fix.id}-{project}.log")
        except TimeoutError:
            print(f"{fix.id}: not finished by the deadline", flush=True)
            return False
        except (ValueError, OSError, StopIteration) as error:
            print(f"{fix.id}: gave no result ({error!r}); see its log", flush=True)
            return False
        print(f"{fix.id}: {cell}", flush=True)
        if machine:
            results.update(fix.id, release(project), nccl={**cell, **machine})
        return cell["verdict"] in verify.PASSING and not cell.get("failures")

    cases = verify.find_cases(arguments.fixes or list(registry.fixes().values()), named=False)
    known = results.read()
    cases.sort(key=lambda case: "nccl" in known.get(case[0].id, {}).get(release(case[1]), {}))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = list(pool.map(run, cases))
    if machine:
        docs.write()
    return summarize(passed)


if __name__ == "__main__":
    sys.exit(main())
