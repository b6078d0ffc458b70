"""Megatron-FSDP writes checkpoints with wrong offsets if ranks order their keys differently.

Each tensor's offset comes from a collective, made in the order of the rank's own dict, so the
ranks may be talking about different tensors. We pass a sorted copy of the dict. The offsets are
stored on the tensors, which the copy shares with the caller's dict.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Iterator

from ..fix import Fix, Function, NotNeeded, Releases, Target
from ..log import announce
from ..recognise import mentions
from ._shared import MEGATRON_LM, UNEVEN_DTENSOR

ID = "fsdp-key-order"
_compared: set[str] = set()


def wrap(original: Function) -> Function:
    if mentions(original, "sorted"):
        raise NotNeeded("already sorts the keys")

    def preprocess_state_dict(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if _another_rank_has_another_order(state_dict):
            announce(ID, "ranks order their state dict's keys differently; visited them sorted")
        ordered = _sorted(state_dict)
        result = original(ordered, *args, **kwargs)
        return state_dict if result is ordered else result

    return preprocess_state_dict


def _sorted(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    # By repr, since an optimizer's state mixes int and str keys.
    return {key: _sorted(value[key]) for key in sorted(value, key=repr)}


def _meshes(state_dict: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state_dict.items():
        if isinstance(value, dict):
            yield from _meshes(value, f"{path}{key!r}")
        elif hasattr(value, "device_mesh"):
            yield f"{path}{key!r}", value.device_mesh


def _another_rank_has_another_order(state_dict: Any) -> bool:
    """Compare with the first rank to leave its order in the store: no collective, no waiting."""
    from hashlib import sha256

    from torch.distributed.distributed_c10d import _get_default_store

    meshes = dict(_meshes(state_dict))
    if not meshes:
        return False
    ranks = meshes[min(meshes)].mesh.tolist()
    key, order = (sha256(repr((ranks, o(meshes))).encode()).hexdigest() for o in (sorted, list))
    if order not in _compared:
        _compared.add(order)
        with suppress(RuntimeError):  # a log line is not worth a failed checkpoint
            first = _get_default_store().compare_set(f"mcore-fixes/{key}", "", order)
            return first not in (b"", order.encode())
    return False


FIX = Fix(
    id=ID,
    symptom="Megatron-FSDP checkpoints get wrong shard offsets if ranks order keys differently",
    example="Two ranks hold a, cut after 1 of 4 rows, and b, cut after 3, in opposite orders. "
    "Rank 1's offsets for a and b are 3, 1. They should be 1, 3.",
    targets=[
        Target(wrap, f"{module}:preprocess_state_dict_for_uneven_dtensor(state_dict)")
        for module in UNEVEN_DTENSOR
    ],
    affected={"megatron-core": Releases("0.14", "0.16"), "megatron-fsdp": Releases("0.1", "0.3")},
    bug=f"{MEGATRON_LM}/pull/3510",
    upstream="fixed in megatron-core 0.17 and megatron-fsdp 0.4",
)
