"""With --no-initialization at TP>1 the gradient norm is too low, so clipping is wrong.

The functions that initialise a weight also set its `tensor_model_parallel`. Without that it passes
for a replica, and the norm counts only the first rank's shard. We set it once the layer is built.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import GROUPED_MLP, LAYERS, MEGATRON_LM
from ._tp_attributes import SETTER_TARGET, lacks_tp_attributes, set_tp_attributes

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from megatron.core import ModelParallelConfig

ID = "uninitialized-grad-norm"
MESSAGE = (
    "With perform_initialization=False, sharded weights lack tensor_model_parallel, so the "
    "gradient norm counts only the first TP rank's shard. The fix sets that attribute."
)
# By class: its weights, and the dimension along which each is sharded.
PARTITION_DIMS = {
    "VocabParallelEmbedding": {"weight": 0},
    "ColumnParallelLinear": {"weight": 0},
    "RowParallelLinear": {"weight": 1},
    "GroupedMLP": {"weight1": 1, "weight2": 0},
}


def wrap(original: Function) -> Function:
    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for weight, partition_dim in _find_uncounted_shards(self, kwargs.get("config")) or ():
            if should_fix(ID, MESSAGE):
                set_tp_attributes(weight, partition_dim, kwargs.get("stride", 1))

    return __init__


@never_raises(ID)
def _find_uncounted_shards(
    layer: Any, config: ModelParallelConfig | None
) -> list[tuple[Tensor, int]]:
    config = config or layer.config  # an embedding does not keep it
    if config.perform_initialization or config.tensor_model_parallel_size == 1:
        return []
    tp_group = getattr(layer, "tp_group", None)
    is_whole = tp_group is not None and tp_group.size() == 1
    class_name = next(c.__name__ for c in type(layer).__mro__ if c.__name__ in PARTITION_DIMS)
    found = []
    for name, partition_dim in PARTITION_DIMS[class_name].items():
        weight = getattr(layer, name)
        # A whole dense weight really is a replica. A whole expert differs between the TP ranks.
        is_replica = is_whole and getattr(weight, "allreduce", True)
        if lacks_tp_attributes(weight) and not is_replica:
            found.append((weight, partition_dim))
    return found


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
    check_finds=("norm",),
    targets=[
        Target(wrap, f"{LAYERS}:VocabParallelEmbedding.__init__(self)"),
        Target(wrap, f"{LAYERS}:ColumnParallelLinear.__init__(self)"),
        Target(wrap, f"{LAYERS}:RowParallelLinear.__init__(self)"),
        Target(wrap, f"{GROUPED_MLP}.__init__(self)", optional=True),
        SETTER_TARGET,
    ],
    report=f"{MEGATRON_LM}/pull/4084",
    upstream_commit="a72c0278e682084824c638df98b67aca088904b1",
)
