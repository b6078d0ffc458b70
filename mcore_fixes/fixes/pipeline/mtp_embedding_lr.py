"""At PP>1, MTP's copy of the embedding is not marked as an embedding.

Optimizers go by that mark. So the copy gets the other learning rate under `decoupled_lr`, and Muon
in place of Adam, and drifts away from the first stage's. We mark it.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix_uncounted
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

ID = "mtp-embedding-lr"
MARK = "is_embedding_or_output_parameter"
MODULE = "megatron.core.models.common.language_module.language_module:LanguageModule"


def wrap(original: Function) -> Function:
    def setup_embeddings_and_output_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        weight = _find_unmarked_copy(self)
        if weight is not None and should_fix_uncounted(ID):
            setattr(weight, MARK, True)
        return result

    return setup_embeddings_and_output_layer


@never_raises(ID)
def _find_unmarked_copy(model: Any) -> Any:
    if not (getattr(model, "mtp_process", False) and hasattr(model, "embedding")):
        return None
    weight = model.embedding.word_embeddings.weight
    return None if hasattr(weight, MARK) else weight


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="At PP>1, MTP's copy of the embedding trains at another rate, and drifts away",
    example="With a learning rate of 1 and a decoupled one of 0.01, that copy gets 1. It should "
    "get 0.01.",
    checkpoints="Existing checkpoints still load, and hold the first stage's copy. Under Muon the "
    "copy changes its optimizer, so resume from the weights alone, or disable the fix.",
    affected={"megatron-core": Releases("0.12", fixed_in="0.18")},
    triggers=[
        When(
            "mtp_num_layers and pipeline_model_parallel_size > 1 and "
            "(decoupled_lr or 'muon' in optimizer)"
        )
    ],
    check_finds=("replicas",),
    targets=[Target(wrap, f"{MODULE}.setup_embeddings_and_output_layer(self)")],
    report=f"{MEGATRON_LM}/issues/5034",
    observable=False,
)
