"""With mRoPE, the documents of a packed row get other tokens' positions, through two bugs.

mRoPE's table has a row for each token of the pack. The fused kernel, and before 0.15 the unfused
code too, reads it from the start for every document. We pick each token's own row instead.

At CP>1 the table is also cut as one sequence, before it is cut per document. We hand on the whole.

Attention sees only distances, so a document of plain text was right with the table's first rows.
To keep its bits, we shift each document's angles to start where the table starts.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix, warn_skipped
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, replacing_attribute
from .._probing import probe
from .._upstream import ROPE_UTILS
from ._rotary import (
    APPLY_ROPE,
    GPT_MODEL,
    PARAMETERS,
    PREPROCESS,
    comes_back_unchanged,
    is_read_by_other_code,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

    from megatron.core.models.gpt import GPTModel

ID = "mrope-packed"
UNFUSED_STARTS_OVER = Releases(fixed_in="0.15")
# A table that is longer than max_seqlen is taken to have a row for each token, and no other is.
GOES_BY_LENGTH, FUSED_GOES_BY_LENGTH = Releases("0.20"), Releases("0.21")
BEFORE_0_21 = Releases(fixed_in="0.21")
CORE = "megatron-core"
STARTS_OVER = (
    "With mRoPE, every document of a packed row would get the positions of the row's first tokens. "
    "The fix gives each token its own position."
)
CUT_TWICE = (
    "At CP>1, mRoPE's table for a packed row would be cut for CP twice. The fix leaves the cut to "
    "attention, which makes it per document."
)
OTHER_CODE = (
    "mRoPE's table for a packed row is cut for CP as one sequence, and the trainer's own attention "
    "code reads it. The fix leaves it so. Check the run against one at CP=1."
)


def wrap_apply(original: Function) -> Function:
    def apply_rotary_pos_emb(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(PARAMETERS, args, kwargs)
        if not (_would_start_over(arguments) and should_fix(ID, STARTS_OVER)):
            return original(*args, **kwargs)
        t = arguments.get("t")
        arguments["freqs"] = _pick_angles(
            arguments.get("freqs"), arguments.get("cu_seqlens"), _get_cp_group(arguments)
        )
        # With one row of the table for each token, the pack is like any sequence.
        arguments["t"], arguments["cu_seqlens"] = t.unsqueeze(1), None
        return arguments.pass_to(original).squeeze(1)

    return apply_rotary_pos_emb


@never_raises(ID)
def _would_start_over(arguments: Arguments) -> bool:
    config, cu_seqlens = arguments.get("config"), arguments.get("cu_seqlens")
    if cu_seqlens is None:
        return False
    tokens = len(arguments.get("t")) * _get_cp_group(arguments).size()
    if len(cu_seqlens) <= 2 or arguments.get("freqs").shape[:2] != (tokens, 1):
        return False
    longest = arguments.get("max_seqlen")
    if longest is not None and (longest >= tokens or FUSED_GOES_BY_LENGTH.include_installed(CORE)):
        return bool(longest >= tokens)
    apply = sys.modules[ROPE_UTILS].apply_rotary_pos_emb
    return bool(_starts_over(apply, bool(config.apply_rope_fusion)))


@probe(ID)
def _starts_over(apply: Function, is_fused: bool) -> bool:
    if not is_fused:
        return UNFUSED_STARTS_OVER.include_installed(CORE)
    return comes_back_unchanged(apply, is_packed=True, mrope_section=[2])


def _get_cp_group(arguments: Arguments) -> ProcessGroup:
    from megatron.core import parallel_state

    group: ProcessGroup = arguments.get("cp_group") or parallel_state.get_context_parallel_group()
    return group


def _pick_angles(table: Tensor, cu_seqlens: Tensor, cp_group: ProcessGroup) -> Tensor:
    """The table's rows for this rank's tokens."""
    import torch

    first_rows, positions = _locate_tokens(cu_seqlens, len(table) // cp_group.size(), cp_group)
    own, from_the_start = table[first_rows + positions], table[positions]
    shifted = own - (table[first_rows] - table[0])
    rounding = 4 * torch.finfo(torch.float32).eps * own.abs()
    return torch.where((shifted - from_the_start).abs() <= rounding, from_the_start, shifted)


def _locate_tokens(
    cu_seqlens: Tensor, tokens: int, cp_group: ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Where each token's document starts in the whole pack, and where the token is in it.

    Of each document's 2 * CP chunks, rank r has the r-th from the start and from the end.
    """
    import torch

    cp_size, cp_rank = cp_group.size(), cp_group.rank()
    starts = cu_seqlens.long() // cp_size  # among this rank's tokens
    token = torch.arange(tokens, device=cu_seqlens.device)
    document = torch.searchsorted(starts[1:-1].contiguous(), token, right=True)
    within = token - starts[document]
    if cp_size == 1:
        return starts[document], within
    chunk_length = (starts.diff()[document] // 2).clamp(min=1)
    chunk = torch.where(within < chunk_length, cp_rank, 2 * cp_size - 1 - cp_rank)
    return starts[document] * cp_size, chunk * chunk_length + within % chunk_length


def wrap_preprocess(original: Function) -> Function:
    def _preprocess(self: GPTModel, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        arguments = Arguments(PREPROCESS, args, kwargs)
        if not _is_cut_as_one_sequence(self, arguments, result):
            return result
        if not _is_read_by_megatron(self):
            if len(arguments.get("packed_seq_params").cu_seqlens_q) > 2:  # or the cut is right
                warn_skipped(ID, OTHER_CODE)
        elif should_fix(ID, CUT_TWICE):
            from megatron.core.models.common.embeddings import rotary_pos_embedding as module

            with replacing_attribute(module, "get_pos_emb_on_this_cp_rank", _leave_whole):
                whole = self.rotary_pos_emb(arguments.get("position_ids"), self.mrope_section)
            decoder_input, _, *others = result
            return (decoder_input, whole, *others)
        return result

    return _preprocess


@never_raises(ID)
def _is_read_by_megatron(model: GPTModel) -> bool:
    return not is_read_by_other_code(model)


def _leave_whole(table: Tensor, *unused: object) -> Tensor:
    return table


@never_raises(ID)
def _is_cut_as_one_sequence(model: GPTModel, arguments: Arguments, result: tuple[Any, ...]) -> bool:
    if getattr(model, "position_embedding_type", None) != "mrope":
        return False
    _, table, *_ = result
    packing = arguments.get("packed_seq_params")
    if table is None or packing is None or packing.qkv_format != "thd":
        return False
    return bool(len(table) < arguments.get("position_ids").size(-1))


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With mRoPE, the documents of a packed row get other tokens' positions",
    example="At CP=2, a row packs two documents, with the positions 0, 1, 2, 3 and 0, 1, 1, 2. "
    "The first rank's tokens get 0, 2, 0, 2. They should get 0, 3, 0, 2.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={CORE: Releases("0.12")},
    requires="position_embedding_type == 'mrope'",
    triggers=[
        When(releases=UNFUSED_STARTS_OVER, only_if="the trainer packs sequences"),
        When("apply_rope_fusion", BEFORE_0_21, only_if="the trainer packs sequences"),
        When("context_parallel_size > 1", BEFORE_0_21, only_if="the trainer packs sequences"),
        When(
            releases=GOES_BY_LENGTH,
            only_if="the trainer packs sequences, and gives the whole row's length as max_seqlen",
        ),
    ],
    check_finds=("gradient",),
    targets=[
        Target(wrap_apply, APPLY_ROPE, only_if="config.mrope_section"),
        Target(
            wrap_preprocess,
            f"{GPT_MODEL}._preprocess(self, input_ids, position_ids)",
            optional=True,
            only_if="self.mrope_section",
        ),
    ],
    report="https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/1776",
    upstream_note="fixed in megatron-core 0.21, unless max_seqlen is the length of the row",
    limit="A model class that builds mRoPE's table itself has to leave it uncut at CP>1.",
    every_rank=False,
)
