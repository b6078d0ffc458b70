"""With learnable attention sinks at TP>1 the gradient norm is too low, so clipping is wrong.

Each rank has the sinks of its own heads in `softmax_offset`, which is not marked as sharded, so
the norm counts only the first rank's. We mark it once the attention is built.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM, TE_LAYERS
from . import _marks

ID = "attention-sink-norm"
LOCAL = "megatron.core.transformer.dot_product_attention:DotProductAttention"


def wrap(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if _has_unmarked_shard(self) and acts(
            ID, "a rank's attention sinks were not marked as sharded; marked them"
        ):
            _marks.mark(self.softmax_offset, 0)

    return __init__


@inspection(ID)
def _has_unmarked_shard(attention: Any) -> bool:
    sinks: Any = getattr(attention, "softmax_offset", None)
    return _marks.is_unmarked(sinks) and len(sinks) < attention.config.num_attention_heads


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The gradient norm leaves out most learnable attention sinks at TP>1",
    example="At TP=2, sinks with gradients 3 and 4 on the two ranks give norm 3. It should be 5.",
    checkpoints="Existing checkpoints still load, but hold weights that were trained with too "
    "little clipping.",
    affected={"megatron-core": Releases("0.15", fixed_in="0.21")},
    triggers=[When("softmax_type == 'learnable' and tensor_model_parallel_size > 1")],
    targets=[
        Target(wrap, f"{LOCAL}.__init__(self)"),
        Target(wrap, f"{TE_LAYERS}:TEDotProductAttention.__init__(self)", optional=True),
        _marks.giving_way(),
    ],
    report=f"{MEGATRON_LM}/issues/7452",
)
