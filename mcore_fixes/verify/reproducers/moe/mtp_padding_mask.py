"""Has an MTP layer, without its weights, roll a padding mask along with its tokens."""

from __future__ import annotations

import torch

from .. import Absent, _models, _mtp
from .._common import on_device, parameters_of, plain

RANKS = 1
RIGHT = [0, 1, 1, 1]

_layer = _mtp.load_module("packed_seq_params").MultiTokenPredictionLayer
if "padding_mask" not in parameters_of(_layer._get_embeddings, "_get_embeddings"):
    raise Absent("This release's multi-token prediction takes no padding mask.")


def run() -> object:
    config = _models.start(mtp_num_layers=1, num_moe_experts=2, add_bias_linear=False)
    layer = _layer.__new__(_layer)
    torch.nn.Module.__init__(layer)
    vars(layer).update(config=config, cp_group=None)
    tokens, hidden_states = on_device([[0, 1, 2, 3]]).long(), on_device([[[0]]] * 4)
    _, _, rolled, *_ = layer._get_embeddings(
        input_ids=tokens,
        position_ids=tokens,
        embedding=lambda **unused: hidden_states,
        hidden_states=hidden_states,
        padding_mask=on_device([[0, 0, 1, 1]]).bool(),
    )
    return plain(rolled[0])
