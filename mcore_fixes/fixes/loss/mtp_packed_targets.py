"""With padded packed sequences, multi-token prediction loses targets or takes another document's.

`roll_tensor` shifts each document by one token, and finds the documents by `cu_seqlens_q`, which
leaves out the padding. Where a probe shows that, we hand it `cu_seqlens_q_padded` instead.
"""

from __future__ import annotations

import copy
import functools
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, note_entered, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, parameter_names
from .._probing import probe
from .._upstream import MEGATRON_LM, MTP

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from megatron.core.packed_seq_params import PackedSeqParams

ID = "mtp-packed-targets"
MESSAGE = (
    "MTP finds packed documents by their unpadded lengths, so it loses or mixes targets. The fix "
    "gives it cu_seqlens_q_padded."
)


def wrap(original: Function) -> Function:
    names = parameter_names(original)

    def roll_tensor(*args: Any, **kwargs: Any) -> Any:
        note_entered(__name__)
        arguments = Arguments(names, args, kwargs)
        packing = arguments.get("packed_seq_params")
        if packing is None or not _misplaces_documents(
            original, packing, arguments.get("cp_group")
        ):
            return original(*args, **kwargs)
        if should_fix(ID, MESSAGE):
            corrected = arguments["packed_seq_params"] = copy.copy(packing)
            corrected.cu_seqlens_q = packing.cu_seqlens_q_padded
        return arguments.pass_to(original)

    return roll_tensor


@never_raises(ID)
def _misplaces_documents(
    roll_tensor: Function, packing: PackedSeqParams, cp_group: ProcessGroup | None
) -> bool:
    import torch

    unpadded, padded = packing.cu_seqlens_q, packing.cu_seqlens_q_padded
    if padded is None or padded is unpadded or not _ignores_padding(roll_tensor):
        return False
    if cp_group is None or cp_group.size() == 1:  # then padding after the last document is harmless
        unpadded, padded = unpadded[:-1], padded[:-1]
    return not torch.equal(unpadded, padded)  # upstream's loop reads these on the host too


@probe(ID)
def _ignores_padding(roll_tensor: Function) -> bool:
    """The documents are [1, padding] and [2, 3]. The bug takes them for [1] and [padding, 2]."""
    import torch

    from megatron.core.packed_seq_params import PackedSeqParams

    tensor = functools.partial(torch.tensor, device="cpu")
    packing = PackedSeqParams(cu_seqlens_q=tensor([0, 1, 3]), cu_seqlens_q_padded=tensor([0, 2, 4]))
    rolled, _ = roll_tensor(tensor([[1, 0, 2, 3]]), packed_seq_params=packing)
    return bool(rolled[0, :3].tolist() == [0, 2, 0])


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
    check_finds=("gradient",),
    targets=[
        Target(
            wrap,
            f"{MTP}:roll_tensor(tensor, shifts, dims)",
            innermost=True,
            runs_in="MultiTokenPredictionLayer",
        )
    ],
    report=f"{MEGATRON_LM}/issues/4747",
)
