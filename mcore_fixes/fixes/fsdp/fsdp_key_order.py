"""Megatron-FSDP writes checkpoints with wrong offsets if ranks order their keys differently.

Each tensor's offset comes from a collective, made in the order of the rank's own dict, so the
ranks may be talking about different tensors. We pass a sorted copy of the dict. The offsets are
stored on the tensors, which the copy shares with the caller's dict.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix_uncounted
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM
from ._packages import UNEVEN_DTENSOR

ID = "fsdp-key-order"


def wrap(original: Function) -> Function:
    def preprocess_state_dict(state_dict: dict[object, object], *args: Any, **kwargs: Any) -> Any:
        in_order = never_raises(ID)(_sorted_copy)(state_dict)
        # One rank cannot know whether the other ranks' order differs.
        if in_order is None or not should_fix_uncounted(ID):
            return original(state_dict, *args, **kwargs)
        result = original(in_order, *args, **kwargs)
        return state_dict if result is in_order else result

    return preprocess_state_dict


def _sorted_copy(value: object) -> object:
    if not isinstance(value, dict):
        return value
    copy = {key: _sorted_copy(value[key]) for key in sorted(value, key=_sorting_name)}
    is_same = list(copy) == list(value) and all(copy[key] is value[key] for key in value)
    return value if is_same else copy


def _sorting_name(key: object) -> str:
    # An optimizer's state mixes int and str keys. The repr of any other key, such as a parameter,
    # may differ between ranks, so those keep their order.
    return repr(key) if isinstance(key, (str, int)) else ""


FIX = Fix(
    id=ID,
    damage=Damage.CORRUPT_FILE,
    symptom="Megatron-FSDP checkpoints get wrong shard offsets if ranks order keys differently",
    example="Two ranks hold a, cut after 1 of 4 rows, and b, cut after 3, in opposite orders. "
    "Rank 1's offsets for a and b are 3, 1. They should be 1, 3.",
    checkpoints="A checkpoint from an affected run may hold shards at wrong offsets. The fix "
    "does not repair it.",
    affected={
        "megatron-core": Releases("0.14", fixed_in="0.17"),
        "megatron-fsdp": Releases("0.1", fixed_in="0.4"),
    },
    triggers=[When("use_megatron_fsdp", only_if="the ranks order their state dicts differently")],
    targets=[
        Target(
            wrap, f"{module}:preprocess_state_dict_for_uneven_dtensor(state_dict)", innermost=True
        )
        for module in UNEVEN_DTENSOR
    ],
    report=f"{MEGATRON_LM}/pull/3510",
    upstream_commit="773c113919cf3f335b45f24ac1d7772ce79c9389",
    observable=False,
)
