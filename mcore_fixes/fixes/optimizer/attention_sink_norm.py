"""With learnable attention sinks at TP>1 the gradient norm is too low, so clipping is wrong.

Each rank has the sinks of its own heads in `softmax_offset`, which lacks `tensor_model_parallel`,
so the norm counts only the first rank's. We set that attribute once the attention is built.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM, TE_LAYERS
from ._tp_attributes import SETTER_TARGET, lacks_tp_attributes, set_tp_attributes

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.transformer.dot_product_attention import DotProductAttention

ID = "attention-sink-norm"
LOCAL_ATTENTION = "megatron.core.transformer.dot_product_attention:DotProductAttention"
MESSAGE = (
    "softmax_offset lacks tensor_model_parallel, so the gradient norm counts only the first TP "
    "rank's attention sinks. The fix sets that attribute."
)


def wrap(original: Function) -> Function:
    def __init__(self: DotProductAttention, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        sinks = _find_uncounted_sinks(self)
        if sinks is not None and should_fix(ID, MESSAGE):
            set_tp_attributes(sinks, partition_dim=0)

    return __init__


@never_raises(ID)
def _find_uncounted_sinks(attention: DotProductAttention) -> Tensor | None:
    sinks: Tensor | None = getattr(attention, "softmax_offset", None)
    if sinks is None or not lacks_tp_attributes(sinks):
        return None
    is_sharded = len(sinks) < attention.config.num_attention_heads
    return sinks if is_sharded else None


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The gradient norm leaves out most learnable attention sinks at TP>1",
    example="At TP=2, sinks with gradients 3 and 4 on the two ranks give norm 3. It should be 5.",
    checkpoints="Existing checkpoints still load, but hold weights that were trained with too "
    "little clipping.",
    affected={"megatron-core": Releases("0.15", fixed_in="0.21")},
    triggers=[When("softmax_type == 'learnable' and tensor_model_parallel_size > 1")],
    patch_needs=("uninitialized-grad-norm",),
    check_finds=("norm",),
    targets=[
        Target(wrap, f"{LOCAL_ATTENTION}.__init__(self)"),
        Target(wrap, f"{TE_LAYERS}:TEDotProductAttention.__init__(self)", optional=True),
        SETTER_TARGET,
    ],
    report=f"{MEGATRON_LM}/issues/7452",
)
