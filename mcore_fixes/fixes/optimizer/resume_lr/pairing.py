"""Megatron pairs saved parameter groups with live ones by a key, and can get that wrong.

From 0.16 to 0.18 two groups can have the same key, and one gets the other's learning rate. From
0.19 the key holds `max_lr` and `min_lr`, and loading raises if they have changed. We pair the
groups ourselves, and for the length of the load give each pair a key of its own.
"""

from __future__ import annotations

import sys
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Iterator, Sequence

from ....engine.gate import never_raises, should_fix
from ..._optimizers import get_inner
from ..._upstream import OPTIMIZER
from .groups import ID, LIMITS, ParamGroup, copy_keys, get_limits, get_param_groups

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

MESSAGE = (
    "Megatron would pair the checkpoint's parameter groups with the wrong ones, or with none. The "
    "fix pairs them by their settings, or else by their order."
)
PAIR_NUMBER = "is_decoupled_lr"  # a part of every release's key, which loading does not else read


@contextmanager
def pairing_rightly(
    optimizer: MegatronOptimizer, state_dict: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Gives the state dict to load inside the block."""
    live_groups = get_param_groups(optimizer)
    partners = _find_partners(live_groups, state_dict) if live_groups else None
    if not partners or not should_fix(ID, MESSAGE):
        yield state_dict
        return

    saved_groups = get_inner(state_dict)["param_groups"]
    groups_before = [dict(group) for group in live_groups]
    keyed_groups = [dict(group) for group in saved_groups]
    for number, (live, partner) in enumerate(zip(live_groups, partners)):
        live[PAIR_NUMBER] = number
        copy_keys([PAIR_NUMBER, *LIMITS], live, keyed_groups[partner])
    try:
        yield _with_param_groups(state_dict, keyed_groups)
    finally:
        for groups in (live_groups, get_param_groups(optimizer)):
            for group, before in zip(groups, groups_before):
                copy_keys([PAIR_NUMBER], before, group)
    for group, partner in zip(get_param_groups(optimizer), partners):
        copy_keys(LIMITS, saved_groups[partner], group)


def _with_param_groups(state_dict: dict[str, Any], groups: list[ParamGroup]) -> dict[str, Any]:
    inner = {**get_inner(state_dict), "param_groups": groups}
    return {**state_dict, "optimizer": inner} if "optimizer" in state_dict else inner


@never_raises(ID)
def _find_partners(live_groups: list[ParamGroup], state_dict: dict[str, Any]) -> list[int] | None:
    """For each live group the index of its saved one, unless Megatron pairs them rightly itself."""
    key_names = vars(sys.modules[OPTIMIZER]).get("param_group_identifier_keys")
    saved_groups = get_inner(state_dict).get("param_groups")
    if not key_names or not saved_groups or len(saved_groups) != len(live_groups):
        return None  # without such names, Megatron goes by the order
    if all(len(_find_alike(live, saved_groups, key_names)) == 1 for live in live_groups):
        return None

    lasting_names = [name for name in key_names if name not in LIMITS]
    partners = []
    for index, live in enumerate(live_groups):
        live_indices = _find_alike(live, live_groups, lasting_names)
        saved_indices = _find_alike(live, saved_groups, lasting_names)
        if len(saved_indices) != len(live_indices):
            return None
        live_limits = [get_limits(live_groups[each]) for each in live_indices]
        saved_limits = [get_limits(saved_groups[each]) for each in saved_indices]
        limits_tell_apart = all(
            saved_limits.count(limits) == live_limits.count(limits) == 1 for limits in live_limits
        )
        if limits_tell_apart:
            partners.append(saved_indices[saved_limits.index(get_limits(live))])
        else:
            partners.append(saved_indices[live_indices.index(index)])
    return partners


def _find_alike(group: ParamGroup, others: list[ParamGroup], names: Sequence[str]) -> list[int]:
    def key(each: ParamGroup) -> list[object]:
        # NeMo renames some of them with `pre_`. A value that is false counts as a missing one.
        return [each.get(name, each.get(f"pre_{name}")) or None for name in names]

    return [index for index, other in enumerate(others) if key(other) == key(group)]
