"""After a sample with padding, other samples lose the same places of their loss mask.

`GPTDataset` zeroes a sample's padded places in the mask that it has cached for all samples. Once a
sample has had the cached mask itself, we give the cache a clean one.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ...engine.gate import is_on, never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._upstream import GPT_DATASET, MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.datasets.gpt_dataset import GPTDataset

ID = "dataset-loss-mask"
MESSAGE = (
    "GPTDataset has masked one sample's padding in the loss mask that it caches for all samples. "
    "The fix keeps that padding to its own sample."
)
CLEAN_MASK = "_mcore_fixes_clean_mask"  # the dataset's attribute


def wrap_init(original: Function) -> Function:
    def __init__(self: GPTDataset, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        # Unpickling a function imports its module, which brings the plugin into spawned workers.
        getattr(self, "__dict__", {})["_mcore_fixes_travels_along"] = wrap_init

    return __init__


def wrap_getitem(original: Function) -> Function:
    def __getitem__(self: GPTDataset, idx: int | None, *args: Any, **kwargs: Any) -> Any:
        sample = original(self, idx, *args, **kwargs)
        clean_mask = _get_clean_mask_if_cache_was_used(self, idx, sample)
        if clean_mask is None:
            return sample
        is_spoiled = not clean_mask.equal(self.cached_loss_mask)  # type: ignore[arg-type]
        # The cache gets a new mask even if this one is unspoiled, because the sample holds it.
        may_replace = should_fix(ID, MESSAGE) if is_spoiled else is_on(ID)
        if may_replace:
            self.cached_loss_mask = clean_mask.clone()  # type: ignore[assignment]
        return sample

    return __getitem__


@never_raises(ID)
def _get_clean_mask_if_cache_was_used(
    dataset: GPTDataset, idx: int | None, sample: dict[str, Tensor]
) -> Tensor | None:
    cached = dataset.cached_loss_mask
    # For the index None, the cached mask is changed and then not returned.
    if cached is None or (idx is not None and sample["loss_mask"] is not cached):
        return None
    if not hasattr(dataset, CLEAN_MASK):
        _, loss_mask, _ = sys.modules[GPT_DATASET]._get_ltor_masks_and_position_ids(
            sample["tokens"],
            dataset.config.tokenizer.eod,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        setattr(dataset, CLEAN_MASK, loss_mask)
    clean_mask: Tensor = getattr(dataset, CLEAN_MASK)
    return clean_mask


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
        Target(wrap_getitem, f"{GPT_DATASET}:GPTDataset.__getitem__(self, idx)", innermost=True),
    ],
    report=f"{MEGATRON_LM}/issues/1269",
    every_rank=False,
)
