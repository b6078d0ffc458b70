"""With padded packed sequences, multi-token prediction loses targets or takes another document's.

`roll_tensor` shifts each document by one token, and finds the documents by their unpadded lengths.
Where a probe shows that, we hand it the places at which they really lie.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import argument, replaced
from .._upstream import MEGATRON_LM
from ._mtp import MTP

ID = "mtp-packed-targets"


def wrap(original: Function) -> Function:
    def roll_tensor(*args: Any, **kwargs: Any) -> Any:
        packing = argument(args, kwargs, 4, "packed_seq_params")
        group = argument(args, kwargs, 3, "cp_group")
        right = packing is not None and _real_places(original, packing, group)
        if right and acts(ID, "MTP took padded documents for unpadded; gave it their real places"):
            args, kwargs = replaced(args, kwargs, 4, "packed_seq_params", right)
        return original(*args, **kwargs)

    return roll_tensor


@inspection(ID)
def _real_places(original: Function, packing: Any, group: Any) -> Any:
    import torch

    lengths, padded = packing.cu_seqlens_q, packing.cu_seqlens_q_padded
    if padded is None or padded is lengths or not _ignores_padding(original):
        return None
    is_alone = group is None or group.size() == 1
    # Upstream's loop reads these on the host too. On one rank, padding at the end is harmless.
    if torch.equal(lengths[:-1], padded[:-1]) if is_alone else torch.equal(lengths, padded):
        return None
    right = copy.copy(packing)
    right.cu_seqlens_q = padded
    return right


@functools.lru_cache(maxsize=None)
def _ignores_padding(roll_tensor: Function) -> bool:
    import torch

    from megatron.core.packed_seq_params import PackedSeqParams

    tensor = functools.partial(torch.tensor, device="cpu")
    packing = PackedSeqParams(cu_seqlens_q=tensor([0, 1, 3]), cu_seqlens_q_padded=tensor([0, 2, 4]))
    return bool(roll_tensor(tensor([[1, 0, 2, 3]]), packed_seq_params=packing)[0][0, 2] != 3)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="MTP loses or mixes targets in padded packed sequences, and at CP>1 can raise",
    example="Documents 1, 2, 3 and 4, 5, 6, 7, each padded to 4 tokens, give the next tokens "
    "2, 3, 0, 4, 5, 6, 0, 7. They should be 2, 3, 0, 0, 5, 6, 7, 0.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16", fixed_in="0.20")},
    triggers=[
        When("mtp_num_layers", only_if="sequences are packed, with padding between the documents")
    ],
    targets=[Target(wrap, f"{MTP}:roll_tensor(tensor, shifts, dims)", innermost=True)],
    report=f"{MEGATRON_LM}/issues/4747",
)
