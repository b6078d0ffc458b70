"""With sequence parallelism, an expert's bias gets other experts' gradients, or its own twice.

A row-parallel layer marks its bias to be summed over the dense TP group. With another expert TP,
the ranks of that group hold other experts, or replicas that the expert group has summed already.
We clear the mark once the layer is built.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, When
from ._experts import after_each_layer, is_row_bias, tp_groups

ID = "expert-row-bias"


def wrap(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for bias in _wrongly_marked(self, kwargs) or ():
            if acts(ID, "an expert's bias was to be summed over dense TP; stopped that"):
                bias.sequence_parallel = False

    return __init__


@inspection(ID)
def _wrongly_marked(layer: Any, arguments: Any) -> list[Any]:
    group, dense = tp_groups(layer, arguments)
    if group is None or group.size() in dense:
        return []
    biases = [p for name, p in layer.named_parameters(recurse=False) if is_row_bias(layer, name)]
    # One that is reduced as a dense layer's does need that sum.
    return [p for p in biases if getattr(p, "sequence_parallel", False) and not p.allreduce]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Experts' output biases get each other's gradients, with sequence parallelism",
    example="At TP=2 with sequence parallelism, EP=2 and expert TP=1, two experts' biases with "
    "gradients 1 and 10 both end up with 11. Each should keep its own.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.10")},
    requires="num_experts and add_bias_linear and sequence_parallel and "
    "expert_tensor_parallel_size != tensor_model_parallel_size",
    triggers=[When("expert_model_parallel_size > 1"), When(releases=Releases("0.19"))],
    targets=[target for target in after_each_layer(wrap) if "Row" in target.places[0].name],
)
