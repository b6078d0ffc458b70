"""In a packed row, Mamba's state runs on from one document into the next.

The mixer hands its kernel the packing's `seq_idx`, which is None unless the trainer has set
`total_tokens`. We derive it from the documents' boundaries, on the device and without a sync.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.packed_seq_params import PackedSeqParams

ID = "mamba-packed-leak"
MIXER_MODULE = "megatron.core.ssm.mamba_mixer"
MESSAGE = (
    "PackedSeqParams has no total_tokens, so Mamba's kernel would carry its state from one "
    "document into the next. The fix tells the kernel where each document starts."
)
WRONG_LAYOUT = (
    f"mcore-fixes: {ID}: mamba-ssm 2.2.5 and 2.2.6 cannot keep packed documents apart unless a "
    "rank's number of Mamba heads is a multiple of 8. Install mamba-ssm 2.3 or later, or lower TP "
    f"or CP. MCORE_FIXES_DISABLE={ID} lets the job go on, with documents that see one another."
)


def wrap(original: Function) -> Function:
    def _ssm_training(self: object, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(("zxBCdt", "packed_seq_params"), args, kwargs)
        packing = arguments.get("packed_seq_params")
        boundaries = _find_unheeded_boundaries(packing)
        if boundaries is None or not should_fix(ID, MESSAGE):
            return original(self, *args, **kwargs)
        packing = arguments["packed_seq_params"] = copy.copy(packing)
        # After the exchanges of SP and CP, the input is the whole row.
        packing.seq_idx = _derive_seq_idx(boundaries, len(arguments.get("zxBCdt")))
        try:
            return arguments.pass_to(partial(original, self))
        except RuntimeError as error:
            if "seq_idx is only supported for channel last" not in str(error):
                raise
            raise RuntimeError(WRONG_LAYOUT) from error

    return _ssm_training


@never_raises(ID)
def _find_unheeded_boundaries(packing: PackedSeqParams | None) -> Tensor | None:
    if packing is None or getattr(packing, "seq_idx", None) is not None:
        return None
    padded = packing.cu_seqlens_q_padded
    boundaries = packing.cu_seqlens_q if padded is None else padded
    return None if boundaries is None or boundaries.numel() <= 2 else boundaries.flatten()


def _derive_seq_idx(boundaries: Tensor, length: int) -> Tensor:
    """[0, 2, 5] and 6 give [[0, 0, 1, 1, 1, 2]]: trailing padding is a document of its own."""
    import torch

    positions = torch.arange(length, dtype=boundaries.dtype, device=boundaries.device)
    ends = boundaries[1:].contiguous()
    return torch.searchsorted(ends, positions, right=True, out_int32=True).unsqueeze(0)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="In a packed row, Mamba layers let each document see the ones before it",
    example="A row packs documents of 5 and 7 tokens. At its last token the state holds 12 tokens. "
    "It should hold 7.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.17", fixed_in="0.20")},
    triggers=[
        When("mamba", only_if="the trainer packs sequences and does not set total_tokens on them")
    ],
    check_finds=("layer",),
    targets=[
        Target(
            wrap,
            f"{MIXER_MODULE}:MambaMixer._ssm_training(self, zxBCdt)",
            only_if="packed_seq_params",
        )
    ],
    report="https://github.com/NovaSky-AI/SkyRL/issues/2056",
    every_rank=False,
)
