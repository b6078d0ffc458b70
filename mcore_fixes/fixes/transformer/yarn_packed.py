"""At CP>1, YaRN's table for a packed row is cut for CP twice.

`GPTModel` cuts it as one sequence, and attention then cuts it for each document. We hand on the
whole table, as `GPTModel` does for the plain rotary embedding.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from ._rotary import GPT_MODEL, PREPROCESS, is_read_by_other_code

if TYPE_CHECKING:
    from megatron.core.models.gpt import GPTModel

ID = "yarn-packed"
MESSAGE = (
    "At CP>1, YaRN's table for a packed row would be cut for CP twice. The fix leaves the cut to "
    "attention, which makes it per document."
)


def wrap(original: Function) -> Function:
    def _preprocess(self: GPTModel, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        length = _find_whole_length(self, Arguments(PREPROCESS, args, kwargs), result)
        if not (length and should_fix(ID, MESSAGE)):
            return result
        whole, _ = self.rotary_pos_emb(length, packed_seq=True)
        decoder_input, _, *others = result
        return (decoder_input, whole, *others)

    return _preprocess


@never_raises(ID)
def _find_whole_length(
    model: GPTModel, arguments: Arguments, result: tuple[Any, ...]
) -> int | None:
    """None unless the table has been cut."""
    packing = arguments.get("packed_seq_params")
    if packing is None or getattr(model, "position_embedding_type", None) != "yarn":
        return None
    _, table, *_ = result
    length = int(max(packing.max_seqlen_q, packing.max_seqlen_kv))
    is_cut = packing.qkv_format == "thd" and len(table) < length
    return length if is_cut and not is_read_by_other_code(model) else None


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With YaRN at CP>1, the tokens of a packed row get the wrong positions",
    example="At CP=2, attention needs the positions 0 to 3 of a document, and the first rank's "
    "table holds 0 and 3. It should hold 0, 1, 2, 3.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.15", fixed_in="0.16")},
    triggers=[
        When(
            "position_embedding_type == 'yarn' and context_parallel_size > 1",
            only_if="the trainer packs sequences",
        )
    ],
    check_finds=("layer",),
    targets=[
        Target(
            wrap,
            f"{GPT_MODEL}._preprocess(self, input_ids, position_ids)",
            only_if="self.config.yarn_rotary_scaling_factor",
        )
    ],
    every_rank=False,
)
