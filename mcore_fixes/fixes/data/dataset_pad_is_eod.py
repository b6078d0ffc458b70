"""If the tokenizer pads with its end-of-document token, the model never learns to stop.

`GPTDataset` turns every pad token into token 0 and masks it, so also each end of a document. We
have it pad with the id that it uses for tokenizers without a pad token, which no document holds.
Where the data files hold that token several times in a row, all but the first are padding, and
those we mask as Megatron did.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Dict, NamedTuple

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import GPT_DATASET, MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.datasets.gpt_dataset import GPTDataset

    Sample = Dict[str, Tensor]

ID = "dataset-pad-is-eod"
MESSAGE = (
    "The tokenizer's pad token also ends documents, so GPTDataset masks every end of a document. "
    "The fix keeps them in the loss."
)
NO_TOKEN = -1
STORED_PADDING = "_mcore_fixes_stored_padding"  # the dataset's attribute


class StoredPadding(NamedTuple):
    """Unpickling this imports its module, which brings the plugin into a spawned loader worker."""

    token: int


def wrap_init(original: Function) -> Function:
    def __init__(self: GPTDataset, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if _pads_with_an_end(self) and should_fix(ID, MESSAGE):
            setattr(self, STORED_PADDING, StoredPadding(self._pad_token_id))
            self._pad_token_id = NO_TOKEN

    return __init__


@never_raises(ID)
def _pads_with_an_end(dataset: GPTDataset) -> bool:
    if getattr(dataset.config, "allow_ambiguous_pad_tokens", False):
        return False
    ends = []
    for name in ("eod", "eos"):
        with suppress(AttributeError, NotImplementedError):
            ends.append(getattr(dataset.config.tokenizer, name))
    return dataset._pad_token_id not in (None, NO_TOKEN) and dataset._pad_token_id in ends


def wrap_getitem(original: Function) -> Function:
    def __getitem__(self: GPTDataset, idx: int | None, *args: Any, **kwargs: Any) -> Any:
        sample = original(self, idx, *args, **kwargs)
        stored = getattr(self, "__dict__", {}).get(STORED_PADDING)
        if stored is None:
            return sample
        return _mask_stored_padding(sample, stored.token) or sample

    return __getitem__


@never_raises(ID)
def _mask_stored_padding(sample: Sample, pad: int) -> Sample:
    tokens, labels = sample["tokens"], sample["labels"]
    label_is_padding = (tokens == pad) & (labels == pad)
    token_is_padding = label_is_padding.roll(1)  # each label is the next place's token
    token_is_padding[0] = False
    return {
        **sample,
        "tokens": tokens.masked_fill(token_is_padding, 0),
        "labels": labels.masked_fill(label_is_padding, 0),
        "loss_mask": sample["loss_mask"].masked_fill(label_is_padding, 0),
    }


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="If the pad token is the end-of-document token, that token becomes 0 and is masked",
    example="With pad = eod = 9, the tokens 5, 6, 9, 7 come out as 5, 6, 0, 7. They should stay.",
    checkpoints="Existing checkpoints still load, but their model was never trained to end a "
    "document.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.16")},
    triggers=[
        When(
            "not allow_ambiguous_pad_tokens",
            only_if="the tokenizer's pad token is its end-of-document token",
        )
    ],
    targets=[
        Target(wrap_init, f"{GPT_DATASET}:GPTDataset.__init__(self)"),
        Target(wrap_getitem, f"{GPT_DATASET}:GPTDataset.__getitem__(self, idx)"),
    ],
    report=f"{MEGATRON_LM}/pull/2017",
    upstream_commit="75c07217d1e1a7120fe431670245a03425447f81",
)
