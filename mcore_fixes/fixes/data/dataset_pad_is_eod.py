"""If the tokenizer pads with its end-of-document token, the model never learns to stop.

`GPTDataset` turns every pad token into token 0 and masks it, so also each end of a document. We
have it pad with the id that it uses for tokenizers without a pad token, which no document holds.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import GPT_DATASET, MEGATRON_LM

ID = "dataset-pad-is-eod"
NO_TOKEN = -1


def wrap(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if _pads_with_an_end(self) and acts(
            ID, "the pad token also ends documents, which were masked; kept them"
        ):
            self._pad_token_id = NO_TOKEN

    return __init__


@inspection(ID)
def _pads_with_an_end(dataset: Any) -> bool:
    ends = []
    for name in ("eod", "eos"):
        with suppress(AttributeError, NotImplementedError):
            ends.append(getattr(dataset.config.tokenizer, name))
    is_wanted = getattr(dataset.config, "allow_ambiguous_pad_tokens", False)
    pad = dataset._pad_token_id
    return pad not in (None, NO_TOKEN) and pad in ends and not is_wanted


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
    targets=[Target(wrap, f"{GPT_DATASET}:GPTDataset.__init__(self)")],
    report=f"{MEGATRON_LM}/pull/2017",
    upstream_commit="75c07217d1e1a7120fe431670245a03425447f81",
)
