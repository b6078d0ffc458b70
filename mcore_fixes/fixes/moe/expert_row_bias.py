"""With sequence parallelism, an expert's bias gets other experts' gradients, or its own twice.

A row-parallel layer sets `sequence_parallel` on its bias, to have its gradient all-reduced over the
dense TP group. With another expert TP, the ranks of that group hold other experts, or replicas that
the expert DP group has all-reduced already. We clear the attribute once the layer is built.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, When
from ._experts import ROW_LAYERS, constructor_targets, find_expert_layout, is_row_bias

if TYPE_CHECKING:
    from torch.nn import Module, Parameter

ID = "expert-row-bias"
MESSAGE = (
    "Megatron would all-reduce the gradient of an expert's linear_fc2.bias over the dense TP "
    "group, mixing different experts. The fix skips that all-reduce."
)


def wrap(original: Function) -> Function:
    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for bias in _find_wrongly_reduced_biases(self, kwargs) or ():
            if should_fix(ID, MESSAGE):
                vars(bias).update(sequence_parallel=False)

    return __init__


@never_raises(ID)
def _find_wrongly_reduced_biases(layer: Module, arguments: dict[str, Any]) -> list[Parameter]:
    layout = find_expert_layout(layer, arguments)
    if layout is None or layout.has_dense_tp_size:
        return []
    biases = [p for name, p in layer.named_parameters(recurse=False) if is_row_bias(layer, name)]
    # With `allreduce` a bias is reduced as a dense layer's, and then it does need that all-reduce.
    return [
        bias
        for bias in biases
        if getattr(bias, "sequence_parallel", False) and not getattr(bias, "allreduce", True)
    ]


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
    triggers=[
        When("transformer_impl == 'local' and expert_model_parallel_size > 1"),
        When("transformer_impl == 'local'", releases=Releases("0.19")),
        When("use_cpu_initialization and not moe_grouped_gemm", releases=Releases("0.19")),
    ],
    check_finds=("gradient", "layer"),
    targets=constructor_targets(wrap, ROW_LAYERS),
)
