"""Multi-latent attention gets wrong gradients at TP>1, through two bugs.

The rotary key's gradient lacks an all-reduce, and `q_layernorm`'s gets one too many.
"""

from __future__ import annotations

from ....fix import Damage, Fix, Releases, Target, When
from ..._upstream import FINALIZE, MEGATRON_LM
from . import q_layernorm, rotary_key
from .rotary_key import ID

MLA = "megatron.core.transformer.multi_latent_attention:MLASelfAttention"


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Multi-latent attention gets wrong gradients at TP>1",
    example="At TP=2, the gradient of the rotary key's projection is 0.5 of the sum over all "
    "heads. It should be equal.",
    checkpoints="Existing checkpoints still load, but hold weights trained with this bug. "
    "Without sequence parallelism, the TP ranks' replicas of a duplicated down projection "
    "drifted apart, and a checkpoint keeps only the first rank's.",
    affected={"megatron-core": Releases("0.11")},
    requires="multi_latent_attention and tensor_model_parallel_size > 1",
    triggers=[
        When("not sequence_parallel"),
        When("transformer_impl == 'local'"),
        When(releases=Releases(fixed_in="0.14")),
    ],
    check_finds=("gradient", "replicas"),
    targets=[
        Target(
            rotary_key.wrap,
            f"{MLA}.get_query_key_value_tensors(self, hidden_states)",
            runs_in="MLASelfAttention",
        ),
        Target(
            q_layernorm.wrap,
            f"{FINALIZE}:_allreduce_non_tensor_model_parallel_grads(model, config)",
            f"{FINALIZE}:_allreduce_layernorm_grads(model, config)",
        ),
    ],
    report=f"{MEGATRON_LM}/issues/1699",
    limit="The experimental absorbed MLA is not cured.",
)
