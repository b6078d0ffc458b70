"""With `init_model_with_meta_device` at PP>1, the last stage's copy of a tied embedding stays 0.

Megatron zeroes the copy, and skips the all-reduce that fills it, in case the weight has no storage.
Its own embedding does have storage. Then we let it do the all-reduce.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import replacing_attribute

ID = "meta-tied-embeddings"
MODULE = "megatron.core.models.common.language_module.language_module:LanguageModule"
MESSAGE = (
    "On the meta device, the last stage's copy of the embedding would start as zeros. The fix "
    "fills it from the first stage. A checkpoint that is loaded next would have done that too."
)


def wrap(original: Function) -> Function:
    def setup_embeddings_and_output_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (_has_a_copy_with_storage(self) and should_fix(ID, MESSAGE)):
            return original(self, *args, **kwargs)
        with replacing_attribute(self.config, "init_model_with_meta_device", False):
            return original(self, *args, **kwargs)

    return setup_embeddings_and_output_layer


@never_raises(ID)
def _has_a_copy_with_storage(model: Any) -> bool:
    """Both ends build their weight in the same way, so they give the same answer."""
    config = model.config
    has_copy = model.share_embeddings_and_output_weights or config.mtp_num_layers
    if not (has_copy and config.pipeline_model_parallel_size > 1):
        return False
    weight = model.shared_embedding_or_output_weight()
    return weight is not None and not (config.use_cpu_initialization or weight.is_meta)


FIX = Fix(
    id=ID,
    damage=Damage.LOST_STATE,
    symptom="On the meta device at PP>1, the last stage's tied embedding starts as zeros",
    example="The first stage's embedding starts at 1, and the last stage's at 0. It should be 1.",
    checkpoints="Existing checkpoints still load. A run from scratch had an output layer that "
    "differed from the embedding, and only the embedding was saved.",
    affected={"megatron-core": Releases("0.17", fixed_in="0.21")},
    triggers=[
        When(
            "init_model_with_meta_device and pipeline_model_parallel_size > 1",
            only_if="the embeddings are tied or there is MTP, and the run starts from scratch",
        )
    ],
    check_finds=("replicas",),
    targets=[
        Target(
            wrap,
            f"{MODULE}.setup_embeddings_and_output_layer(self)",
            only_if="self.config.init_model_with_meta_device",
        )
    ],
)
