"""A check that all ranks of a job run the same code."""

from __future__ import annotations

import hashlib
from itertools import groupby
from pathlib import Path
from typing import Any, Dict, Iterable

from .. import projects
from . import hooks, settings, states
from .log import describe

MOST_LISTED = 6  # values of one fact, and runs of ranks with one value
MOST_COMPARED = 32  # kinds of rank, once they are known to differ
FAILED = "failed"

Facts = Dict[str, str]


def check_ranks(group: Any = None) -> None:
    """Raise the same `RuntimeError` on every rank of `group` if the ranks differ.

    Compares the plugin's version and settings, the frameworks' versions, the source files that
    have fixes, and the fixes that failed. In strict mode a failed fix raises even if all ranks
    share it. This is a collective: every rank of the group must call it.
    """
    import torch.distributed as dist

    if not dist.is_initialized():
        raise RuntimeError("Call torch.distributed.init_process_group before check_ranks.")
    hooks.catch_up()
    outcomes = states.of_all()
    failures = states.failures(outcomes)
    kinds = _exchange((_facts(outcomes), failures, settings.is_strict()), group)
    found = differences((facts, ranks) for (facts, _, _), ranks in kinds)
    if found:
        raise RuntimeError(
            "mcore-fixes: the ranks differ. Give all of them the same image and the same "
            "MCORE_FIXES_* variables.\n  " + "\n  ".join(found)
        )
    anywhere = {id_: why for (_, failed, _), _ in kinds for id_, why in failed.items()}
    is_strict = any(strict for (_, _, strict), _ in kinds)
    states.report(anywhere if is_strict else failures, is_strict)


def _exchange(mine: Any, group: Any) -> list[tuple[Any, list[int]]]:
    """What each kind of rank has to say, with its ranks. Of the others only a digest travels."""
    import torch.distributed as dist

    gathered: list[Any] = [None] * dist.get_world_size(group)
    digest = _digest(repr(mine).encode())
    dist.all_gather_object(gathered, (dist.get_rank(), digest), group=group)
    ranks_by_digest: dict[str, list[int]] = {}
    for rank, theirs in gathered:
        ranks_by_digest.setdefault(theirs, []).append(rank)
    if len(ranks_by_digest) == 1:
        return [(mine, ranks_by_digest[digest])]
    kinds: list[tuple[Any, list[int]]] = []
    for ranks in sorted(ranks_by_digest.values(), key=len, reverse=True):
        if len(kinds) >= MOST_COMPARED and differences((said[0], r) for said, r in kinds):
            break
        box = [mine]
        dist.broadcast_object_list(box, src=ranks[0], group=group)
        kinds.append((box[0], ranks))
    return kinds


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _facts(outcomes: dict[str, states.Outcome]) -> Facts:
    from .. import __version__

    facts = {"mcore-fixes": __version__}
    facts["disabled fixes"] = ",".join(sorted(states.disabled)) or "none"
    facts["fixes that only observe"] = ",".join(sorted(states.observing)) or "none"
    for fix_id, (state, _, _) in outcomes.items():
        # A stage that has not imported a module knows nothing about its fix, so it has no say.
        if state not in (states.WAITING, states.DISABLED):
            facts[fix_id] = FAILED if state == states.FAILED else "fine"
    try:
        facts.update(_installed())
    except Exception as error:  # the other ranks are waiting for this one
        facts["installed code"] = describe(error)
    else:
        facts["installed code"] = "readable"
    return facts


def _installed() -> Facts:
    facts = {name: projects.version(name) or "not installed" for name in projects.PROJECTS}
    # A patched rank and a wrapped one are both right, but need not make the same collectives.
    fixes = states.fixes.values()
    for module in sorted({p.module for fix in fixes for t in fix.targets for p in t.places}):
        file = Path(projects.file_of(module) or "")
        if file.is_file():
            facts[f"source of {module}"] = _digest(file.read_bytes())
    return facts


def differences(kinds: Iterable[tuple[Facts, list[int]]]) -> list[str]:
    """A line for each fact on which ranks disagree, naming those outside the largest party."""
    parties: dict[str, dict[str, list[int]]] = {}
    for facts, ranks in kinds:
        for fact, value in facts.items():
            parties.setdefault(fact, {}).setdefault(value, []).extend(ranks)
    lines = []
    for fact, by_value in parties.items():
        (usual, most), *odd = sorted(by_value.items(), key=lambda party: -len(party[1]))
        if odd:
            listed = [f"{value} on {compact(sorted(ranks))}" for value, ranks in odd[:MOST_LISTED]]
            more = f"; {len(odd) - MOST_LISTED} more values" if len(odd) > MOST_LISTED else ""
            lines.append(
                f"{fact}: {'; '.join(listed)}{more}, against {usual} on {len(most)} others"
            )
    return lines


def compact(ranks: list[int]) -> str:
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    listed = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MOST_LISTED]]
    more = f", ... ({len(ranks)} in all)" if len(runs) > MOST_LISTED else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(listed)}{more}"
