"""Under autocast, multimodal RoPE computes its angles in 16 bits.

They come from a matrix product, which autocast narrows. We turn autocast off around it.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When

ID = "mrope-autocast"
MODULE = "megatron.core.models.common.embeddings.rotary_pos_embedding"
MESSAGE = "Autocast would round mRoPE's angles to 16 bits. The fix computes them in fp32."


def wrap(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        device = _find_device_under_autocast(self)
        if not (device and should_fix(ID, MESSAGE)):
            return original(self, *args, **kwargs)
        with torch.autocast(device, enabled=False):
            return original(self, *args, **kwargs)

    return forward


@never_raises(ID)
def _find_device_under_autocast(embedding: Any) -> str | None:
    import torch

    device: str = embedding.inv_freq.device.type
    return device if torch.is_autocast_enabled(device) else None


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Under autocast, multimodal RoPE rounds its positions to 16 bits",
    example="In bf16, position 1001 gets an angle of 1000. It should get 1001.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.12", fixed_in="0.21")},
    triggers=[When("position_embedding_type == 'mrope'", only_if="the model runs under autocast")],
    targets=[Target(wrap, f"{MODULE}:MultimodalRotaryEmbedding.forward(self)")],
)
