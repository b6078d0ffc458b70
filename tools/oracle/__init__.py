"""Trains Megatron's GPTModel under a parallel layout and on one rank, and has `check` compare them.

It needs torch and megatron-core, and on gloo `prepare` has to come first.
"""

from __future__ import annotations

import importlib
import shutil
import tempfile
import textwrap
import zlib
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple

from mcore_fixes.check import judge
from mcore_fixes.check.result import Finding
from mcore_fixes.ranks.launch import VALUE, Result, launch
from mcore_fixes.ranks.placement import Placement

from .case import Case

DEADLINE = 120.0
MOST_NAMED = 3
LONGEST_ERROR = 300
# Trained weights, and the references that many cases have in common.
_SHARED = tempfile.TemporaryDirectory(prefix="mcore-fixes-")


class Verdict(NamedTuple):
    # "agrees", "differs", "unclear" (`check` cannot judge), "refused" (by Megatron) or "broke"
    kind: str
    detail: str = ""
    hits: frozenset[str] = frozenset()  # the fixes that met their bug, on any rank
    left_alone: frozenset[str] = frozenset()  # those that warned of something they do not cure
    findings: frozenset[str] = frozenset()  # their kinds
    suspects: frozenset[str] = frozenset()  # the fixes that `check` names for them
    distances: tuple[float, ...] = ()  # of the gradients from the reference's, over their norms
    first: tuple[str | None, ...] = ()  # the kind, the quantity and the tensor of the first finding
    cause: str = ""


def prepare(backend: str) -> None:
    """Load the frameworks, on gloo with the stand-ins for the GPU."""
    if backend == "gloo":
        importlib.import_module("mcore_fixes.standins.training").install()
    importlib.import_module(f"{__name__}.training")
    importlib.import_module("mcore_fixes.record.recorder")  # once, and not in each forked rank


def check(case: Case, backend: str = "gloo", keep_in: Path | None = None) -> Verdict:
    """`keep_in` gets the records, in the folders `run`, `reference` and `resumed`."""
    if backend == "nccl":
        case = case.on_gpus()
    if case.trained_in:
        case = _with_trained_weights(case, backend)
    if case.is_pretrained and backend == "gloo":  # once, for all ranks that are forked
        text = importlib.import_module(f"{__name__}.text")
        text.read_pretrained(), text.read_tokens(is_pretrained=True)
    runs = {"run": case, "reference": case.on_one_rank()}
    comparisons = [("run", "reference")]
    if case.resumes:
        runs["resumed"] = case.after_resuming()
        comparisons.append(("resumed", "run"))
    with tempfile.TemporaryDirectory(prefix="mcore-fixes-") as temporary:
        folder, outcomes = keep_in or Path(temporary), []
        for name, each in runs.items():
            shared = Path(_SHARED.name, str(zlib.crc32(repr(each).encode())))
            if name == "reference" and shared.exists():
                shutil.copytree(shared, folder / name, dirs_exist_ok=True)
                continue
            work = partial(_on_a_rank, each, folder / name, temporary, name == "resumed")
            results = on_ranks(each, work, backend)
            # If one stage refuses, the others break.
            failures = [result for result in results if result.kind != VALUE]
            failure = min(failures, key=lambda each: not _is_refusal(each), default=None)
            if failure:
                detail = textwrap.shorten(f"{name}: {failure.content}", LONGEST_ERROR)
                return Verdict("refused" if _is_refusal(failure) else "broke", detail)
            if name != "reference":
                outcomes += [result.content for result in results]
            elif each.is_pretrained or each.trained_in:
                shutil.copytree(folder / name, shared)
        judged = [judge(folder / run, folder / reference) for run, reference in comparisons]
    findings = [finding for result in judged for finding in result.findings]
    reasons = [reason for result in judged for reason in result.cannot_judge]
    kind = "differs" if findings else "unclear" if reasons else "agrees"
    return Verdict(
        kind,
        detail="; ".join(map(_describe, findings[:MOST_NAMED]) if findings else reasons),
        hits=frozenset(fix_id for each in outcomes for fix_id in each.hits),
        left_alone=frozenset(fix_id for each in outcomes for fix_id in each.left_alone),
        findings=frozenset(finding.kind for finding in findings),
        suspects=frozenset(fix_id for finding in findings for fix_id in finding.fixes),
        distances=tuple(judged[0].distances.values()),
        first=next(((each.kind, each.quantity, each.tensor) for each in findings), ()),
        cause=next((each.cause for each in findings if each.cause), ""),
    )


def _with_trained_weights(case: Case, backend: str) -> Case:
    """Cases that have the same model and seed share them."""
    from . import training

    plain = case.on_one_rank().without("bf16").with_(is_packed=False, has_shared_prompt=False)
    model = zlib.crc32(repr(sorted(plain.config.items())).encode())
    path = str(Path(_SHARED.name, f"{model}-{case.seed}.pt"))
    if not Path(path).exists():
        plain = plain.with_(trained_in=path, micro_batch_size=8, num_microbatches=1)
        on_ranks(plain, partial(training.train_briefly, plain), backend)
    return case.with_(trained_in=path)


def _is_refusal(result: Result) -> bool:
    return str(result.content).startswith("Refused")


def _describe(finding: Finding) -> str:
    what = f"{finding.quantity} of {finding.tensor}" if finding.tensor else finding.detail
    size = "" if finding.distance is None else f", {finding.distance:.1%} off"
    return f"step {finding.step}, {finding.kind}: {what}{size}"


def on_ranks(
    case: Case, work: Callable[[], object], backend: str = "gloo", deadline: float = DEADLINE
) -> list[Result]:
    """Call `work` on as many ranks as the case needs."""
    from mcore_fixes.ranks.joining import join_process_group

    size = case.world_size
    placement = Placement(backend, size)
    meet = partial(join_process_group, backend, load_frameworks=partial(prepare, backend))
    with tempfile.TemporaryDirectory(prefix="mcore-fixes-") as folder:
        seats = [
            seat._replace(environment={**placement.environment, **seat.environment})
            for seat in placement.seats(size, folder)
        ]
        return launch(meet, work, seats, deadline, placement.start_method)


def _on_a_rank(case: Case, records: Path, checkpoint: str, is_resumed: bool) -> object:
    from . import training

    training.start_recording(records, "3-4" if is_resumed else "1-4")
    return training.train(case, checkpoint, is_resumed)
