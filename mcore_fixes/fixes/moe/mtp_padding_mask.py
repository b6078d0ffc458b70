"""MTP's router takes padding for real tokens at the end of each row, document and SP shard.

MTP rolls the padding mask with the tokens. The roll fills with 0, which in this mask means a real
token, and it does not reach across SP ranks. We roll the whole row's mask of real tokens instead.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from .._probing import probe
from .._upstream import MTP

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer

ID = "mtp-padding-mask"
PARAMETERS = (
    "input_ids",
    "position_ids",
    "embedding",
    "hidden_states",
    "packed_seq_params",
    "padding_mask",
)
MESSAGE = (
    "Rolling the padding mask for MTP would mark the last place of each row, document and SP shard "
    "as a real token. The fix rolls it so that padding stays padding."
)


def wrap(original: Function) -> Function:
    def _get_embeddings(self: MultiTokenPredictionLayer, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(PARAMETERS, args, kwargs)
        mask = arguments.get("padding_mask")
        if not (_would_be_wrong(self, mask) and should_fix(ID, MESSAGE)):
            return original(self, *args, **kwargs)
        arguments["padding_mask"] = None
        input_ids, position_ids, _, *others = arguments.pass_to(partial(original, self))
        rolled = _roll(self, mask, input_ids.size(-1), arguments.get("packed_seq_params"))
        return (input_ids, position_ids, rolled, *others)

    return _get_embeddings


@never_raises(ID)
def _would_be_wrong(layer: MultiTokenPredictionLayer, mask: Tensor) -> bool:
    import torch

    if mask is None or not layer.config.num_moe_experts:  # only a router reads the mask
        return False
    if mask.dtype != torch.bool or mask.dim() != 2:
        raise ValueError("the mask is not a boolean one of [batch, sequence]")
    return bool(_turns_padding_real(type(layer)._get_embeddings, layer=layer))


@probe(ID)
def _turns_padding_real(method: Function, layer: MultiTokenPredictionLayer) -> bool:
    """Asks the layer's outermost method, so that a trainer's cure above ours counts too."""
    import torch

    alone = copy.copy(layer)
    vars(alone).update(config=copy.copy(layer.config), cp_group=None, sequence_parallel=False)
    alone.config.sequence_parallel = False
    tokens, hidden = torch.ones(1, 2, device="cpu").long(), torch.ones(2, 1, 1, device="cpu")
    _, _, rolled, *_ = method(
        alone,
        input_ids=tokens,
        position_ids=tokens,
        embedding=lambda **unused: hidden,
        hidden_states=hidden,
        padding_mask=tokens.bool(),
    )
    return bool(rolled.tolist() == [[True, False]])


def _roll(layer: MultiTokenPredictionLayer, mask: Tensor, length: int, packing: object) -> Tensor:
    from megatron.core import tensor_parallel
    from megatron.core.transformer import multi_token_prediction

    is_sharded = mask.size(-1) < length
    tp_group: Any = layer.tp_group if is_sharded else None
    if is_sharded:
        mask = tensor_parallel.gather_from_sequence_parallel_region(
            mask.T.contiguous(), group=tp_group
        ).T
    is_real, _ = multi_token_prediction.roll_tensor(
        ~mask, shifts=-1, dims=-1, cp_group=layer.cp_group, packed_seq_params=packing
    )
    rolled: Tensor = ~is_real
    if is_sharded:
        rolled = rolled.chunk(tp_group.size(), dim=-1)[tp_group.rank()]
    return rolled.contiguous()


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="MTP's router counts padding as real tokens at the end of each row and SP shard",
    example="The padding mask 0, 0, 1, 1 is rolled to 0, 1, 1, 0. It should become 0, 1, 1, 1.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.18", fixed_in="0.20")},
    triggers=[When("mtp_num_layers and num_experts", only_if="the model is given a padding mask")],
    targets=[
        Target(
            wrap,
            f"{MTP}:MultiTokenPredictionLayer._get_embeddings(self, {', '.join(PARAMETERS)})",
            only_if="padding_mask",
        )
    ],
)
