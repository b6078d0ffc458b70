"""The layer-wise optimizer, which distributed Muon uses, counts experts wrongly in the norm.

At DP=1 it shards nothing, though the experts can have replicas, and it counts each replica. On 0.19
it also gives its inner optimizers no expert TP group, so they leave some experts' biases out.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM

ID = "layer-wise-expert-norm"
OPTIMIZER = "megatron.core.optimizer.layer_wise_optimizer:LayerWiseDistributedOptimizer"
LACKS_THE_GROUP = Releases("0.19", fixed_in="0.20")  # before, expert-grad-norm cures that
REPLICAS = (
    "The layer-wise optimizer would count each replica of an expert in the gradient norm. The fix "
    "counts only the first."
)
NO_GROUP = (
    "The layer-wise optimizer would go by the dense TP group for the experts' gradient norm. The "
    "fix gives it the expert TP group."
)


def wrap(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        replicas = _find_further_replicas(self)
        if replicas and should_fix(ID, REPLICAS):
            for parameter in replicas:
                parameter.shared = True  # as the second copy of a tied embedding is
        lacking = _find_optimizers_without_group(self)
        if lacking and should_fix(ID, NO_GROUP):
            for inner in lacking:
                inner.expert_tp_group = self.pg_collection.expt_tp

    return __init__


def _list_experts(optimizer: Any) -> list[Any]:
    groups = (group for group in optimizer.param_groups if group.get("is_expert_parallel"))
    return [parameter for group in groups for parameter in group["params"]]


@never_raises(ID)
def _find_further_replicas(optimizer: Any) -> list[Any]:
    groups, experts = optimizer.pg_collection, _list_experts(optimizer)
    if not experts or optimizer.expt_dp_params_list or groups.dp_cp.size() > 1:
        return []
    return [p for p in experts if groups.expt_dp.rank() > 0 and not getattr(p, "shared", False)]


@never_raises(ID)
def _find_optimizers_without_group(optimizer: Any) -> list[Any]:
    if not LACKS_THE_GROUP.include_installed("megatron-core"):
        return []
    return [
        inner
        for inner in optimizer.chained_optimizers
        if getattr(inner, "expert_tp_group", None) is None
        and any(not getattr(p, "tensor_model_parallel", False) for p in _list_experts(inner))
    ]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Distributed Muon gets the gradient norm of an MoE model wrong",
    example="At DP=1, gradients 3 in a dense weight and 4 in an expert with two replicas give "
    "norm 6.403. It should be 5.",
    checkpoints="Existing checkpoints still load, but hold weights trained with wrong clipping.",
    affected={"megatron-core": Releases("0.16", fixed_in="0.21")},
    requires="num_experts and 'muon' in optimizer and "
    "expert_tensor_parallel_size != tensor_model_parallel_size",
    triggers=[
        When(
            "data_parallel_size * context_parallel_size == 1 and tensor_model_parallel_size > "
            "expert_model_parallel_size * expert_tensor_parallel_size",
            only_if="the optimizer is the layer-wise one",
        ),
        When(
            "add_bias_linear",
            releases=LACKS_THE_GROUP,
            only_if="the optimizer is the layer-wise one",
        ),
    ],
    check_finds=("norm",),
    targets=[Target(wrap, f"{OPTIMIZER}.__init__(self)")],
    report=f"{MEGATRON_LM}/issues/6099",
)
