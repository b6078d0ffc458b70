"""Gives a small input to the norm that Gemma 3 has after its attention."""

from __future__ import annotations

from megatron.bridge.models.gemma.gemma3_provider import TERowParallelLinearLayerNorm

from .. import _models
from .._common import on_device, plain

RANKS = 1
RIGHT = 0.707  # 0.001 / sqrt(0.001 ** 2 + 1e-6)


def run() -> object:
    config = _models.start(normalization="RMSNorm", layernorm_epsilon=1e-6)
    fields = {"bias": False, "input_is_parallel": True, "skip_bias_add": True, "is_expert": False}
    layer = TERowParallelLinearLayerNorm(
        32, 32, config=config, init_method=config.init_method, **fields
    )
    return plain(layer.cuda().post_layernorm(on_device([[0.001] * 32]))[0, 0])
