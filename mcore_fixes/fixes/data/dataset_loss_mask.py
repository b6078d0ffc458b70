"""After a sample with padding, other samples lose the same places of their loss mask.

`GPTDataset` zeroes a sample's padded places in the mask that it has cached for all samples. Once a
sample has had the cached mask itself, we give the cache a clean one.
"""

from __future__ import annotations

import sys
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._upstream import GPT_DATASET, MEGATRON_LM

ID = "dataset-loss-mask"
CLEAN = "_mcore_fixes_clean_mask"


def wrap_init(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        # Unpickling a function imports its module, which brings the plugin into spawned workers.
        getattr(self, "__dict__", {})["_mcore_fixes_travels_along"] = wrap_init

    return __init__


def wrap_item(original: Function) -> Function:
    def __getitem__(self: Any, idx: Any, *args: Any, **kwargs: Any) -> Any:
        sample = original(self, idx, *args, **kwargs)
        clean = _clean_mask_if_shared(self, idx, sample)
        if clean is not None:
            is_spoiled = not clean.equal(self.cached_loss_mask)
            met = "a sample's padding was masked in later samples too; kept it to that sample"
            if acts(ID, met if is_spoiled else None):
                self.cached_loss_mask = clean.clone()
        return sample

    return __getitem__


@inspection(ID)
def _clean_mask_if_shared(dataset: Any, index: Any, sample: Any) -> Any:
    cached = dataset.cached_loss_mask
    # For the index None, the cached mask is changed and then not returned.
    if cached is None or (index is not None and sample["loss_mask"] is not cached):
        return None
    if CLEAN not in vars(dataset):
        make = sys.modules[GPT_DATASET]._get_ltor_masks_and_position_ids
        vars(dataset)[CLEAN] = make(sample["tokens"], dataset.config.tokenizer.eod, *[False] * 4)[1]
    return vars(dataset)[CLEAN]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="After a padded sample, later samples lose the same places of their loss mask",
    example="After a sample that ends in two pad tokens, one without any gets the loss mask "
    "1, 1, 0, 0. It should be all ones.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.8", fixed_in="0.21")},
    triggers=[
        When(
            "not (reset_position_ids or reset_attention_mask or eod_mask_loss)",
            only_if="some samples of a GPTDataset hold pad tokens",
        )
    ],
    targets=[
        Target(wrap_init, f"{GPT_DATASET}:GPTDataset.__init__(self)"),
        Target(wrap_item, f"{GPT_DATASET}:GPTDataset.__getitem__(self, idx)", innermost=True),
    ],
    report=f"{MEGATRON_LM}/issues/1269",
    every_rank=False,
)
