"""A check that all ranks of a job run the same code."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from . import projects, states

MOST_LISTED = 6  # values of one fact, and runs of ranks with one value


def check_ranks(group: Any = None) -> None:
    """Raise the same `RuntimeError` on every rank of `group` if the ranks differ.

    Compares the plugin's version, the frameworks' versions and the fixes enabled. This is a
    collective: every rank of the group must call it.
    """
    import torch.distributed as dist

    if not dist.is_initialized():
        raise RuntimeError("Call torch.distributed.init_process_group before check_ranks.")
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (dist.get_rank(), _facts()), group=group)
    found = differences(dict(gathered))
    if found:
        raise RuntimeError(
            "mcore-fixes: the ranks differ. Give all of them the same image and the same "
            "MCORE_FIXES_* variables.\n  " + "\n  ".join(found)
        )


def _facts() -> dict[str, str]:
    from . import __version__

    facts = {"mcore-fixes": __version__}
    facts.update((name, projects.version(name) or "not installed") for name in projects.PROJECTS)
    facts["disabled fixes"] = ",".join(sorted(states.disabled)) or "none"
    for fix in states.fixes.values():
        state = states.of_fix(fix).state
        # A stage that has not imported a module knows nothing about its fix, so it has no say.
        if state not in (states.WAITING, states.DISABLED):
            facts[fix.id] = "failed" if state == states.FAILED else "fine"
    return facts


def differences(facts_by_rank: dict[int, dict[str, str]]) -> list[str]:
    """A line for each fact on which ranks disagree, naming those outside the largest party."""
    parties: dict[str, dict[str, list[int]]] = {}
    for rank, facts in sorted(facts_by_rank.items()):
        for fact, value in facts.items():
            parties.setdefault(fact, {}).setdefault(value, []).append(rank)
    lines = []
    for fact, by_value in parties.items():
        (usual, most), *odd = sorted(by_value.items(), key=lambda party: -len(party[1]))
        if odd:
            listed = [f"{value} on {_compact(ranks)}" for value, ranks in odd[:MOST_LISTED]]
            more = f"; {len(odd) - MOST_LISTED} more values" if len(odd) > MOST_LISTED else ""
            lines.append(
                f"{fact}: {'; '.join(listed)}{more}, against {usual} on {len(most)} others"
            )
    return lines


def _compact(ranks: list[int]) -> str:
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    listed = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MOST_LISTED]]
    more = f", ... ({len(ranks)} in all)" if len(runs) > MOST_LISTED else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(listed)}{more}"
