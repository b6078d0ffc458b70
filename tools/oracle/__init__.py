"""Trains Megatron's GPTModel under a parallel layout, and compares each step with one rank's.

`check` needs torch and megatron-core, and on gloo `prepare` has to come first.
"""

from __future__ import annotations

import importlib
import tempfile
from functools import partial
from typing import Callable, NamedTuple

from mcore_fixes.ranks.launch import VALUE, Result, launch
from mcore_fixes.ranks.placement import Placement

from .case import Case

DEADLINE = 120.0


class Verdict(NamedTuple):
    kind: str  # "agrees", "differs", "refused" (by Megatron's own checks) or "broke"
    detail: str = ""
    hits: frozenset[str] = frozenset()  # the fixes that met their bug, on any rank
    left_alone: frozenset[str] = frozenset()  # those that warned of something they do not cure


def prepare(backend: str) -> None:
    """Load the frameworks, on gloo with the stand-ins for the GPU."""
    if backend == "gloo":
        importlib.import_module("mcore_fixes.standins.training").install()
    importlib.import_module(f"{__name__}.training")


def check(case: Case, backend: str = "gloo") -> Verdict:
    from .compare import first_difference, lasting_difference

    if backend == "nccl":
        case = case.on_gpus()
    cases = [case, case.on_one_rank()]
    if case.rounds_coarsely:
        cases.append(case.on_one_rank().in_other_precision())
    with tempfile.TemporaryDirectory(prefix="mcore-fixes-") as folder:
        runs = []
        for each in cases:
            results = on_ranks(each, partial(_on_a_rank, each, folder), backend)
            failure = next((result for result in results if result.kind != VALUE), None)
            if failure:
                is_refusal = str(failure.content).startswith("Refused")
                where = "" if each is case else "on one rank: "
                return Verdict("refused" if is_refusal else "broke", f"{where}{failure.content}")
            runs.append([result.content for result in results])
    ranks, [reference] = runs[:2]
    if case.rounds_coarsely:
        difference = lasting_difference(ranks, reference, other_precision=runs[2][0])
    else:
        difference = first_difference(ranks, reference)
    hits = frozenset(fix_id for rank in ranks for fix_id in rank.hits)
    left_alone = frozenset(fix_id for rank in ranks for fix_id in rank.left_alone)
    return Verdict("differs" if difference else "agrees", difference or "", hits, left_alone)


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


def _on_a_rank(case: Case, folder: str) -> object:
    from .training import train

    return train(case, folder)
