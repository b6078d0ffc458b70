"""Run pytest files on four local ranks, with the torch and megatron-core that are importable.

    python -m tools.on_ranks [--nccl] [FILE ...]

Unlike torchrun it imports the frameworks once, and survives a file whose ranks hang or abort.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from mcore_fixes import verify
from mcore_fixes.bundle import export
from mcore_fixes.engine import registry
from mcore_fixes.ranks.launch import VALUE, Result, launch
from mcore_fixes.ranks.placement import ON_GLOO, NoBackend, Placement

from .digests import Digests

RANKS = 4
DEADLINES = {"gloo": 120.0, "nccl": 600.0}  # for one file; NCCL is slow to build communicators


class Tally:
    """A pytest plugin that counts outcomes and keeps the first failure."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.failure = ""

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed:
            import torch.distributed as dist

            if dist.is_initialized():  # or the teardown would wait for ranks that wait for us
                dist.destroy_process_group()
            self.failure = (
                f"{report.when} of {report.head_line}: {report.longrepr.reprcrash.message}"
            )


class TwoCases:
    """A pytest plugin that keeps the first and the last case of each parametrized test."""

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        by_test: dict[str, list[pytest.Item]] = {}
        for item in items:
            by_test.setdefault(item.nodeid.partition("[")[0], []).append(item)
        kept = {item for cases in by_test.values() for item in (cases[0], cases[-1])}
        items[:] = [item for item in items if item in kept]


def run_pytest(arguments: list[str], two_cases: bool) -> dict[str, Any]:
    import torch.distributed as dist

    tally, digests = Tally(), Digests()
    quiet = ["--no-header", "-qq"] if dist.get_rank() else ["-q"]
    options = ["-x", "-p", "no:cacheprovider", "--tb=short", *quiet, *Digests.OPTIONS]
    plugins = [tally, digests, TwoCases()] if two_cases else [tally, digests]
    code = pytest.main([*options, *arguments], plugins)
    if code or not tally.counts["passed"]:
        raise RuntimeError(tally.failure or f"no test passed (pytest's exit status: {code})")
    return {**tally.counts, "bits": digests.by_test}


def summarize(results: list[Result]) -> dict[str, Any]:
    """One file's outcome, from what its ranks say."""
    failures = sorted({result.content for result in results if result.kind != VALUE})
    if failures:
        return {"failures": failures}
    by_rank = [result.content["bits"] for result in results]
    tests = dict.fromkeys(test for rank in by_rank for test in rank)
    bits = {test: " ".join(rank.get(test) or "-" for rank in by_rank) for test in tests}
    empty = [test for test in tests if not any(rank.get(test) for rank in by_rank)]
    if empty:
        return {"failures": [f"no value was compared: {empty}"]}
    return {**results[0].content, "bits": bits}


def load(files: list[str], backend: str) -> None:
    """Import what every rank would."""
    from mcore_fixes.standins import cuda as cuda_on_cpu

    if backend == "gloo":
        cuda_on_cpu.install()
    for file in files:
        name = Path(file).absolute().relative_to(Path(__file__).parents[1]).with_suffix("")
        importlib.import_module(".".join(name.parts))
        del sys.modules[".".join(name.parts)]  # so that pytest can rewrite its assertions


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="default: the test of each fix that concerns you")
    parser.add_argument("--nccl", action="store_true", help="on GPUs, which the ranks may share")
    parser.add_argument("--spawn", action="store_true", help="start gloo's ranks as NCCL's start")
    parser.add_argument("--deadline", type=float, help=f"for one file (default: {DEADLINES})")
    parser.add_argument("--report", type=Path, help="write each file's outcome here, as JSON")
    parser.add_argument("--two-cases", action="store_true", help="of each parametrized test")
    parser.add_argument("-k", default="", help="pytest's -k")
    arguments = parser.parse_args()

    backend = "nccl" if arguments.nccl else "gloo"
    os.environ.update(TORCHDYNAMO_DISABLE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ["PYTEST_ADDOPTS"] = "-p no:unraisableexception"  # which collects garbage, slowly
    os.environ.update({} if arguments.nccl else ON_GLOO)
    from mcore_fixes.ranks.joining import join_process_group

    try:
        placement = Placement(backend, RANKS)
    except NoBackend as error:
        sys.exit(str(error))
    os.environ.update(placement.environment)
    concerned = verify.find_cases(list(registry.fixes().values()), named=False)
    files = arguments.files or list({str(export.test_of(fix)): None for fix, _ in concerned})
    method = "spawn" if arguments.spawn else placement.start_method
    if method == "fork":
        pytest.main(["--co", "-qq", "-p", "no:cacheprovider", __file__])  # loads its own modules
        load(files, backend)

    report, deadline = {}, arguments.deadline or DEADLINES[backend]
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            first = partial(load, [file] if method == "spawn" else [], backend)
            meet = partial(join_process_group, backend, load_frameworks=first)
            work = partial(run_pytest, [file, "-k", arguments.k], arguments.two_cases)
            start = time.monotonic()
            results = launch(meet, work, placement.seats(RANKS, folder), deadline, method)
            outcome = summarize(results)
            report[Path(file).name] = {**outcome, "seconds": round(time.monotonic() - start, 1)}
    print(placement.remark or "")
    for file, outcome in report.items():
        shown = {name: value for name, value in outcome.items() if name != "bits"}
        print(f"{backend}, {RANKS} ranks: {file}: {shown}")
    if arguments.report:
        arguments.report.write_text(json.dumps(report))
    return int(not report or any("failures" in outcome for outcome in report.values()))


if __name__ == "__main__":
    sys.exit(main())
