"""Whole models on NCCL: how far rounding moves right runs, and what a step costs."""

from __future__ import annotations

import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time

from mcore_fixes import projects

from .. import timed_steps
from ..oracle import known_cases
from ..oracle.options import case_of
from .folder import Folder
from .proofs import release_of

LAYOUTS = ["sp+pp+swiglu+rmsnorm", "dp+overlap-grad+dist-opt", "sp+ep+etp1+alltoall"]
ROUNDS = 20


def has_te() -> bool:
    return projects.folder("transformer-engine") is not None


def list_noise_cases() -> list[str]:
    spec = "te+" if has_te() else ""
    return [f"{spec}{precision}{layout}" for precision in ("", "bf16+") for layout in LAYOUTS]


def list_known_cases() -> list[str]:
    return list(known_cases.WITH_TE if has_te() else known_cases.LOCAL_SPEC)


def explain_skip(name: str, backend: str) -> str | None:
    case = case_of(name)
    if case.needs_te and not has_te():
        return f"{name}, because Transformer Engine is not installed"
    needs_apex = backend == "nccl" and case.config.get("gradient_accumulation_fusion")
    if needs_apex and importlib.util.find_spec("fused_weight_gradient_mlp_cuda") is None:
        return f"{name}, because apex's fused weight gradient is not installed"
    return None


def compare_with_one_rank(name: str, backend: str, folder: Folder) -> bool:
    verdict = json.loads(folder.run_module("tools.oracle", backend, name))
    facts = {"verdict": verdict["kind"], "detail": verdict["detail"]}
    if verdict["distances"]:
        facts["median"] = float(f"{statistics.median(verdict['distances']):.2g}")
        facts["largest"] = float(f"{max(verdict['distances']):.2g}")
    folder.add("model", name, release=release_of("megatron-core"), **facts)
    return bool(verdict["kind"] == "agrees")


def measure_cost(backend: str, folder: Folder) -> bool:
    """Nothing else may use the GPU meanwhile."""
    if time.monotonic() >= folder.end:
        raise TimeoutError
    model = "one GPU" if backend == "nccl" else "GPT"
    without = {**os.environ, "MCORE_FIXES_DISABLE": "all"}
    with tempfile.TemporaryDirectory() as records:
        recording = {"MCORE_FIXES_RECORD": records, "MCORE_FIXES_RECORD_STEPS": "1-100"}
        variants = {
            "without the plugin": without,
            "without it again": without,
            "with the plugin": dict(os.environ),
            "recorded": {**os.environ, **recording},
        }
        command = [sys.executable, "-m", "tools.timed_steps", model, backend]
        steps = timed_steps.take_turns(command, variants, ROUNDS if backend == "nccl" else 2)
    for name, own in steps.items():
        ratio, error = timed_steps.compare_times(own, steps["without the plugin"])
        folder.add(
            "cost",
            name,
            release=release_of("megatron-core"),
            milliseconds=round(1e3 * statistics.median(step.seconds for step in own), 1),
            ratio=round(ratio, 3),
            error=round(error, 3),
            megabytes=round(max(step.peak_bytes for step in own) / 2**20),
        )
    return True
