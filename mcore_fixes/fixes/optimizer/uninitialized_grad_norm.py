"""With --no-initialization at TP>1 the gradient norm is too low, so clipping is wrong.

The functions that initialise a weight also mark it as sharded. Unmarked, it passes for a replica,
and the norm counts only the first rank's shard. We mark it once its layer is built.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import LAYERS, MEGATRON_LM
from . import _marks

ID = "uninitialized-grad-norm"
# By class: its weights, and the dimension along which each is sharded.
SHARDED = {
    "VocabParallelEmbedding": {"weight": 0},
    "ColumnParallelLinear": {"weight": 0},
    "RowParallelLinear": {"weight": 1},
    "GroupedMLP": {"weight1": 1, "weight2": 0},
}


def wrap(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for weight, dim in _unmarked(self, kwargs) or ():
            if acts(ID, "an uninitialised weight was not marked as sharded; marked it"):
                _marks.mark(weight, dim, kwargs.get("stride", 1))

    return __init__


@inspection(ID)
def _unmarked(layer: Any, arguments: Any) -> list[tuple[Any, int]]:
    config = arguments.get("config") or layer.config
    if config.perform_initialization or config.tensor_model_parallel_size == 1:
        return []
    dims = next(SHARDED[c.__name__] for c in type(layer).__mro__ if c.__name__ in SHARDED)
    weights = [(getattr(layer, name), dim) for name, dim in dims.items()]
    return [(weight, dim) for weight, dim in weights if _marks.is_unmarked(weight)]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The gradient norm is too low with --no-initialization at TP>1, so clipping is wrong",
    example="At TP=2, an uninitialised layer whose two shards have gradients 3 and 4 gives norm "
    "3. It should be 5.",
    checkpoints="Existing checkpoints still load, but hold weights that were trained with too "
    "little clipping.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.18")},
    triggers=[When("not perform_initialization and tensor_model_parallel_size > 1")],
    targets=[
        *(Target(wrap, f"{LAYERS}:{name}.__init__(self)") for name in list(SHARDED)[:3]),
        Target(
            wrap, "megatron.core.transformer.moe.experts:GroupedMLP.__init__(self)", optional=True
        ),
        _marks.giving_way(),
    ],
    report=f"{MEGATRON_LM}/pull/4084",
    upstream_commit="a72c0278e682084824c638df98b67aca088904b1",
)
