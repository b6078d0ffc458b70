"""A check that all ranks of a job run the same code."""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Dict, Iterable, NamedTuple

from .. import projects
from ..version import __version__
from . import failures, hooks, registry, settings, states
from .log import describe
from .registry import DISABLED, FAILED, WAITING, Mode

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

MOST_LISTED = 6  # values of one fact, and ranges of ranks with one value
MOST_COMPARED = 32  # kinds of rank, once they are known to differ

Facts = Dict[str, str]


class Account(NamedTuple):
    """What a rank tells the other ranks about itself."""

    facts: Facts
    failures: dict[str, str]
    is_strict: bool


class Party(NamedTuple):
    """The ranks that give the same account."""

    account: Account
    ranks: list[int]


def check_ranks(group: ProcessGroup | None = None) -> None:
    """Raise the same `RuntimeError` on every rank of `group` if the ranks differ.

    Compares the plugin's version and settings, the frameworks' versions, the source files that
    have fixes, and the fixes that failed. In strict mode a failed fix raises even if all ranks
    share it. This is a collective: every rank of the group must call it.
    """
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        raise RuntimeError("Call torch.distributed.init_process_group before check_ranks.")
    hooks.catch_up()
    own_failures = failures.find_failures(registry.records)
    own = Account(_collect_facts(), own_failures, settings.is_set(settings.STRICT))
    parties = _exchange(own, group)
    differences = list_differences((party.account.facts, party.ranks) for party in parties)
    if differences:
        raise RuntimeError(
            "mcore-fixes: the ranks differ. Give all of them the same image and the same "
            "MCORE_FIXES_* variables.\n  " + "\n  ".join(differences)
        )
    if any(party.account.is_strict for party in parties):
        anywhere = {i: why for party in parties for i, why in party.account.failures.items()}
        failures.announce(anywhere, is_strict=True)
    failures.announce(own_failures, is_strict=False)


def _exchange(own: Account, group: ProcessGroup | None) -> list[Party]:
    """Every rank sends a digest of its account, and one rank of each party the account itself."""
    dist = sys.modules["torch.distributed"]
    gathered = [(0, "")] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (dist.get_rank(), _digest(repr(own).encode())), group=group)
    ranks_by_digest: dict[str, list[int]] = {}
    for rank, digest in gathered:
        ranks_by_digest.setdefault(digest, []).append(rank)
    largest_first = sorted(ranks_by_digest.values(), key=len, reverse=True)
    if len(largest_first) == 1:
        return [Party(own, largest_first[0])]

    parties: list[Party] = []
    for ranks in largest_first:
        is_enough = len(parties) >= MOST_COMPARED
        if is_enough and list_differences((p.account.facts, p.ranks) for p in parties):
            break
        box = [tuple(own)]  # plain, so that a rank with another version of the plugin can read it
        dist.broadcast_object_list(box, src=ranks[0], group=group)
        parties.append(Party(Account._make(box[0]), ranks))
    return parties


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _collect_facts() -> Facts:
    records = registry.records.values()
    disabled = sorted(record.fix.id for record in records if record.mode is Mode.DISABLE)
    observing = sorted(record.fix.id for record in records if record.only_observes)
    facts = {
        "mcore-fixes": __version__,
        "disabled fixes": ",".join(disabled) or "none",
        "fixes that only observe": ",".join(observing) or "none",
    }
    for fix_id, state in states.all_states().items():
        # A stage that has not imported a module knows nothing about its fix, so it has no say.
        if state.name not in (WAITING, DISABLED):
            facts[fix_id] = FAILED if state.name == FAILED else "fine"
    try:
        facts.update(_facts_of_installed_code())
        facts["installed code"] = "readable"
    except Exception as error:  # the other ranks are waiting for this one
        facts["installed code"] = describe(error)
    return facts


def _facts_of_installed_code() -> Facts:
    facts = {name: projects.version(name) or "not installed" for name in projects.PROJECTS}
    # A patched rank and a wrapped one are both right, but need not make the same collectives.
    targets = [target for fix in registry.fixes().values() for target in fix.targets]
    modules = {location.module for target in targets for location in target.locations}
    modules.update(fix.patch_changes for fix in registry.fixes().values() if fix.patch_changes)
    for module in sorted(modules):
        file = Path(projects.file_of(module) or "")
        if file.is_file():
            facts[f"source of {module}"] = _digest(file.read_bytes())
    return facts


def list_differences(parties: Iterable[tuple[Facts, list[int]]]) -> list[str]:
    """A line for each fact on which ranks disagree, naming the ranks outside the majority."""
    ranks_by_fact: dict[str, dict[str, list[int]]] = {}
    for facts, ranks in parties:
        for fact, value in facts.items():
            ranks_by_fact.setdefault(fact, {}).setdefault(value, []).extend(ranks)
    lines = []
    for fact, ranks_by_value in ranks_by_fact.items():
        usual, *odd = sorted(ranks_by_value, key=lambda value: -len(ranks_by_value[value]))
        if not odd:
            continue
        listed = [f"{v} on {format_ranks(sorted(ranks_by_value[v]))}" for v in odd[:MOST_LISTED]]
        if len(odd) > MOST_LISTED:
            listed.append(f"{len(odd) - MOST_LISTED} more values")
        others = len(ranks_by_value[usual])
        lines.append(f"{fact}: {'; '.join(listed)}, against {usual} on {others} others")
    return lines


def format_ranks(ranks: list[int]) -> str:
    """Sorted ranks, as in "ranks 0-7, 12"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MOST_LISTED]]
    if len(runs) > MOST_LISTED:
        listed.append(f"... ({len(ranks)} in all)")
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(listed)}"
