"""QK-clip leaves out the attention of MTP's layers.

It walks the decoder's layers alone. Afterwards we hand it MTP's, as if they were a decoder's.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When

ID = "qk-clip-mtp"
MESSAGE = "QK-clip would leave out the attention of MTP. The fix clips it and logs it too."


def wrap(original: Function) -> Function:
    def clip_qk(model: Any, *args: Any, **kwargs: Any) -> Any:
        largest = original(model, *args, **kwargs)
        layers = _find_unclipped_layers(model)
        if not (layers and should_fix(ID, MESSAGE)):
            return largest
        inner = SimpleNamespace(decoder=SimpleNamespace(layers=layers))
        chunk = SimpleNamespace(module=SimpleNamespace(module=inner))
        return max(largest, original([chunk], *args, **kwargs))

    return clip_qk


@never_raises(ID)
def _find_unclipped_layers(chunks: Any) -> list[Any]:
    """Clipping clears the logits, so a layer that upstream has clipped is not among them."""
    blocks = filter(None, (getattr(chunk.module.module, "mtp", None) for chunk in chunks))
    modules = (module for block in blocks for module in block.modules())
    return [
        layer
        for layer in modules
        if hasattr(getattr(layer, "self_attention", None), "clip_qk")
        and getattr(layer.self_attention.core_attention, "current_max_attn_logits", None)
        is not None
    ]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="QK-clip neither clips nor logs the attention of MTP",
    example="MTP's largest logit is 1600, at a threshold of 100. Its queries are scaled by 1. They "
    "should be scaled by 0.25.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16")},
    triggers=[When("qk_clip and mtp_num_layers")],
    targets=[Target(wrap, "megatron.core.optimizer.qk_clip:clip_qk(model)")],
)
