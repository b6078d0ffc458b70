"""What the fixes of rotary embeddings share."""

from __future__ import annotations

import importlib
import warnings
from typing import TYPE_CHECKING, Any

from ...engine import unwrapping
from ...fix import Function
from .._backends import ProbeGroup
from .._calls import parameter_names, replacing_attribute
from .._upstream import ROPE_UTILS

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.models.gpt import GPTModel

APPLY_ROPE = f"{ROPE_UTILS}:apply_rotary_pos_emb(t, freqs, config, cu_seqlens)"
PARAMETERS = ("t", "freqs", "config", "cu_seqlens", "mscale", "cp_group")
GPT_MODEL = "megatron.core.models.gpt.gpt_model:GPTModel"
PREPROCESS = (
    "input_ids",
    "position_ids",
    "decoder_input",
    "inference_context",
    "packed_seq_params",
)


def comes_back_unchanged(
    apply: Function, is_packed: bool, mscale: float = 1.0, **settings: object
) -> bool:
    """For a probe: whether `apply` hands a call to the fused kernel just as it came.

    The kernel here returns its input, unless it is told to interleave, or gets another table.
    """
    import torch

    from megatron.core.transformer import TransformerConfig

    t = torch.arange(8.0, device="cpu").view((2, 1, 4) if is_packed else (2, 1, 1, 4))
    table = torch.ones(2, 1, 1, 4, device="cpu")

    def kernel(t: Tensor, *others: object, interleaved: bool = False, **more: object) -> Tensor:
        has_the_table = any(each is table for each in (*others, *more.values()))
        return t if has_the_table and not interleaved else -t

    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    vars(config).update(apply_rope_fusion=True, **settings)
    options: dict[str, object] = {} if mscale == 1 else {"mscale": mscale}
    if is_packed:
        options["cu_seqlens"] = torch.tensor([0, 1, 2], dtype=torch.int, device="cpu")
    rope_utils = importlib.import_module(ROPE_UTILS)
    if "cp_group" in parameter_names(rope_utils.apply_rotary_pos_emb, "apply_rotary_pos_emb"):
        options["cp_group"] = ProbeGroup(1)
    packed_kernel = replacing_attribute(rope_utils, "fused_apply_rotary_pos_emb_thd", kernel)
    plain_kernel = replacing_attribute(rope_utils, "fused_apply_rotary_pos_emb", kernel)
    with packed_kernel, plain_kernel, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return bool(apply(t, table, config=config, **options).equal(t))


def is_read_by_other_code(model: GPTModel) -> bool:
    """Only Megatron's own attention is known to cut a whole table for CP by document."""
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer import attention

    readers = [attention.apply_rotary_pos_emb, rope_utils._apply_rotary_pos_emb_thd]
    for layer in model.decoder.layers:
        own: Any = layer.self_attention
        readers.append(vars(own).get("forward", type(own).forward))
    return any(map(unwrapping.is_changed_by_others, readers))
