"""Takes the gradient norm of each kind of sharded layer, built without initialisation."""

from __future__ import annotations

from megatron.core import tensor_parallel

from .. import _models
from .._common import first_wrong

RANKS = 2
RIGHT = 5


def run() -> object:
    config = _models.start(tp=2, perform_initialization=False)
    options = {"config": config, "init_method": None}
    row = {"bias": False, "input_is_parallel": True, "skip_bias_add": False}
    layers = [
        tensor_parallel.VocabParallelEmbedding(2, 2, **options),
        tensor_parallel.ColumnParallelLinear(2, 2, bias=False, **options),
        tensor_parallel.RowParallelLinear(2, 2, **row, **options),
    ]
    return first_wrong([_models.norm_of_3_and_4(config, layer) for layer in layers], RIGHT)
