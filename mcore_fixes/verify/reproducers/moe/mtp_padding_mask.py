"""Has a real MTP layer roll a padding mask along with its tokens."""

from __future__ import annotations

from megatron.core.models.gpt import GPTModel, gpt_layer_specs

from .. import Absent, _models, _mtp
from .._common import on_device, parameters_of, plain

RANKS = 1
RIGHT = [0, 1, 1, 1]

_layer = _mtp.load_module("packed_seq_params").MultiTokenPredictionLayer
if "padding_mask" not in parameters_of(_layer._get_embeddings, "_get_embeddings"):
    raise Absent("This release's multi-token prediction takes no padding mask.")


def run() -> object:
    config = _models.start(mtp_num_layers=1, num_moe_experts=2, add_bias_linear=False)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(num_experts=2)
    mtp_spec = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    model = GPTModel(config, spec, 8, 4, mtp_block_spec=mtp_spec).cuda()
    tokens = on_device([[0, 1, 2, 3]]).long()
    _, _, rolled, *_ = model.mtp.layers[0]._get_embeddings(
        input_ids=tokens,
        position_ids=tokens,
        embedding=model.embedding,
        hidden_states=model.embedding(tokens, tokens),
        padding_mask=on_device([[0, 0, 1, 1]]).bool(),
    )
    return plain(rolled[0])
