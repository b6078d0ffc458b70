"""Shifts two packed documents by one token. The first is padded."""

from __future__ import annotations

from megatron.core.packed_seq_params import PackedSeqParams

from .. import _mtp
from .._common import on_device, plain

RANKS = 1
RIGHT = [2, 3, 0, 0, 5, 6, 7, 0]

mtp = _mtp.load_module("packed_seq_params")


def run() -> object:
    packing = PackedSeqParams(
        cu_seqlens_q=on_device([0, 3, 7]).int(), cu_seqlens_q_padded=on_device([0, 4, 8]).int()
    )
    tokens = on_device([[1, 2, 3, 0, 4, 5, 6, 7]])
    rolled, _ = mtp.roll_tensor(tokens, packed_seq_params=packing)
    return plain(rolled.flatten())
