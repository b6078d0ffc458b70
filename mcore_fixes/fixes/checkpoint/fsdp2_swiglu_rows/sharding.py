"""Giving the rows that FSDP2 leaves on a rank their true place in the checkpoint."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ....engine.gate import never_raises, should_fix, warn_skipped
from ....fix import Function, NotNeeded, Releases
from ..._calls import Arguments

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.dist_checkpointing import ShardedTensor

ID = "fsdp2-swiglu-rows"
WRITES_OUT_OF_ORDER = Releases(fixed_in="0.19")
DP_SIZE = "_mcore_fixes_fsdp2_size"  # a ShardedTensor's attribute
MESSAGE = (
    "Under FSDP2, the rows of SwiGLU's first layer would be saved and loaded out of order. The fix "
    "puts them in order."
)
SINGLETONS = (
    "Under FSDP2 with singleton_local_shards, SwiGLU's rows are saved out of order. Load such a "
    "checkpoint only in the layout that saved it."
)


class Layout(NamedTuple):
    tp_rank: int
    tp_size: int
    dp_rank: int
    dp_size: int

    def find_place(self, piece: int, pieces: int) -> int:
        """Among all ranks' pieces: the gate's rows of every TP rank come first."""
        in_each_half = self.dp_size * pieces // 2
        half, within = divmod(self.dp_rank * pieces + piece, in_each_half)
        return (half * self.tp_size + self.tp_rank) * in_each_half + within


def _skip_later_releases() -> None:
    if not WRITES_OUT_OF_ORDER.include_installed("megatron-core"):
        raise NotNeeded("This release writes the rows in order.")


def wrap_tensor(original: Function) -> Function:
    _skip_later_releases()

    def make_tp_sharded_tensor_for_checkpoint(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        sharded = original(tensor, *args, **kwargs)
        if type(tensor).__name__ == "DTensor":
            setattr(sharded, DP_SIZE, tensor.device_mesh.size())
        return sharded

    return make_tp_sharded_tensor_for_checkpoint


def wrap_factory(original: Function) -> Function:
    _skip_later_releases()

    def apply_swiglu_sharded_factory(*args: Any, **kwargs: Any) -> Any:
        factory = original(*args, **kwargs)
        names = "original_sh_ten", "sharded_offsets", "singleton_local_shards"
        arguments = Arguments(names, args, kwargs)
        layout = _find_layout(arguments.get("original_sh_ten"))
        if layout and arguments.get("singleton_local_shards"):
            warn_skipped(ID, SINGLETONS)
        elif layout and should_fix(ID, MESSAGE):
            offsets = arguments.get("sharded_offsets")
            return replace(factory, build_fn=partial(_cut_in_order, layout, offsets))
        return factory

    return apply_swiglu_sharded_factory


@never_raises(ID)
def _find_layout(sharded: ShardedTensor) -> Layout | None:
    dp_size = getattr(sharded, DP_SIZE, 1)
    if dp_size == 1:
        return None
    axis, rows = sharded.prepend_axis_num, sharded.local_shape[0]
    tp_rank, dp_rank = divmod(sharded.global_offset[axis] // rows, dp_size)
    return Layout(tp_rank, sharded.global_shape[axis] // rows // dp_size, dp_rank, dp_size)


def _cut_in_order(
    layout: Layout, offsets: tuple[Any, ...], key: str, rows: Tensor, replica_id: Any, *_: object
) -> list[ShardedTensor]:
    from megatron.core.dist_checkpointing import ShardedTensor

    pieces = 1
    if layout.dp_size % 2:  # the middle rank has rows of both halves, and two pieces look old
        pieces = next(count for count in range(4, len(rows) + 1, 2) if len(rows) % count == 0)
    return [
        ShardedTensor.from_rank_offsets(
            key,
            piece,
            *offsets,
            (
                len(offsets),
                layout.find_place(index, pieces),
                layout.tp_size * layout.dp_size * pieces,
            ),
            replica_id=replica_id,
            prepend_axis_num=len(offsets),
        )
        for index, piece in enumerate(rows.detach().chunk(pieces))
    ]
