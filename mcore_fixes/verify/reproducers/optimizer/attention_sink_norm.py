"""Takes the gradient norm of an attention with learnable sinks, of each kind that is here."""

from __future__ import annotations

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from .... import projects
from .. import Absent, _models, _transformer_engine
from .._common import first_wrong

RANKS = 2
RIGHT = 5
NOTE = _transformer_engine.unchecked("attention layers")

if not hasattr(TransformerConfig, "softmax_type"):
    raise Absent("This release has no attention sinks.")


def run() -> object:
    config = _models.start(tp=2, softmax_type="learnable")
    kinds: list[type] = [DotProductAttention]
    version = projects.version("transformer-engine")
    if version and projects.minor(version) >= (2, 8):  # the first with sinks
        from megatron.core.extensions.transformer_engine import TEDotProductAttention

        kinds.append(TEDotProductAttention)
    layers = [kind(config, 1, AttnMaskType.causal, "self") for kind in kinds]
    return first_wrong([_models.norm_of_3_and_4(config, layer) for layer in layers], RIGHT)
