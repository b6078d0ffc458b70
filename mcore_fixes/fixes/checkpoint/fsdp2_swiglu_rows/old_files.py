"""Reading a checkpoint that FSDP2 wrote out of order.

We have the reads planned as if each saved piece were in its true place, and then point each read
at where that piece really is in the file.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ....engine.gate import never_raises, should_fix
from ....fix import Function
from ..._calls import replacing_attribute
from .sharding import ID, Layout

if TYPE_CHECKING:
    from torch import Size
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata

FIRST_LAYER = ("linear_fc1.weight", "linear_fc1.bias")
MESSAGE = (
    "FSDP2 wrote this checkpoint with the rows of SwiGLU's first layer out of order. The fix reads "
    "them in the right order."
)


def wrap(original: Function) -> Function:
    def create_local_plan(self: Any, *args: Any, **kwargs: Any) -> Any:
        true_offsets = _find_true_offsets(self)
        if not (true_offsets and should_fix(ID, MESSAGE)):
            return original(self, *args, **kwargs)
        entries = dict(self.metadata.state_dict_metadata)
        for key, offsets in true_offsets.items():
            chunks = [replace(c, offsets=offsets[c.offsets]) for c in entries[key].chunks]
            entries[key] = replace(entries[key], chunks=chunks)
        as_if = replace(self.metadata, state_dict_metadata=entries)
        with replacing_attribute(self, "metadata", as_if):
            plan = original(self, *args, **kwargs)
        saved_at = {
            (key, true): saved
            for key, offsets in true_offsets.items()
            for saved, true in offsets.items()
        }
        items = []
        for item in plan.items:
            index = item.storage_index
            offset = saved_at.get((index.fqn, index.offset), index.offset)
            items.append(replace(item, storage_index=replace(index, offset=offset)))
        return replace(plan, items=items)

    return create_local_plan


@never_raises(ID)
def _find_true_offsets(planner: Any) -> dict[str, dict[Size, Size]]:
    """For each scrambled tensor that is wanted: by a piece's saved offsets, its true ones."""
    if hasattr(planner, "_sort_fsdp2_swiglu_rows"):  # our source patch, which would sort them again
        return {}
    entries, found = planner.metadata.state_dict_metadata, {}
    for key in planner.state_dict:
        if key.endswith(FIRST_LAYER) and key in entries:
            second = entries.get(f"{key.rpartition('linear_fc1')[0]}linear_fc2.weight")
            axis = -1 if key.endswith("bias") else -2
            if second and (offsets := _sort_pieces(entries[key], axis, second)):
                found[key] = offsets
    return found


def _sort_pieces(
    first: TensorStorageMetadata, axis: int, second: TensorStorageMetadata
) -> dict[Size, Size]:
    import torch

    if len(second.size) < 2:
        return {}
    dp_size, tp_size = (second.size[each] // second.chunks[0].sizes[each] for each in (-2, -1))
    rows = first.chunks[0].sizes[axis]
    if dp_size == 1 or first.size[axis] != 2 * tp_size * dp_size * rows:
        return {}
    found = {}
    for chunk in first.chunks:
        piece, rank = divmod(chunk.offsets[axis] // rows, tp_size * dp_size)
        layout = Layout(rank // dp_size, tp_size, rank % dp_size, dp_size)
        true = list(chunk.offsets)
        true[axis] = layout.find_place(piece, pieces=2) * rows
        found[chunk.offsets] = torch.Size(true)
    return found
