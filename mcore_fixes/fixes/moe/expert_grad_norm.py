"""The gradient norm leaves expert parameters out, or counts them twice, so clipping is wrong.

To count each parameter once, Megatron drops those without `tensor_model_parallel` on all but the
first rank of the dense TP group. For experts that is the wrong group, and from 2.13 Transformer
Engine no longer sets the attribute on grouped weights. We work out for each expert parameter
whether this rank has to count it. `tensor_model_parallel` stays: checkpoints and refit read it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import LAYERS, MEGATRON_LM
from ._experts import constructor_targets, find_expert_layout, is_row_bias

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

ID = "expert-grad-norm"
MESSAGE = (
    "The gradient norm leaves out an expert's parameter, or counts it twice, because it goes by "
    "the dense TP group. The fix counts it once."
)
# Attributes of a parameter. They are plain booleans, so a pickled model does not need the plugin.
COUNTS_HERE = "_mcore_fixes_counts_here"
ONLY_IN_EXPERT_GROUP = "_mcore_fixes_counts_only_in_expert_group"
NOT_PLAIN = (COUNTS_HERE, "orig_param")  # a dense parameter has neither


def wrap_layer(original: Function) -> Function:
    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _note_parameters(self, kwargs)

    return __init__


@never_raises(ID)
def _note_parameters(layer: Module, arguments: dict[str, Any]) -> None:
    layout = find_expert_layout(layer, arguments)
    if layout is None:
        return
    for name, parameter in layer.named_parameters(recurse=False):
        is_shard = not is_row_bias(layer, name)
        setattr(parameter, COUNTS_HERE, is_shard or layout.expert_tp_group.rank() == 0)
        setattr(parameter, ONLY_IN_EXPERT_GROUP, not layout.has_dense_tp_size)


@never_raises(ID)
def _counts_here(parameter: Tensor) -> bool | None:
    """Whether this rank has to count the parameter, or None to leave that to Megatron."""
    parameter = getattr(parameter, "orig_param", parameter)  # as Megatron-FSDP keeps it
    is_in_expert_group = not getattr(parameter, "allreduce", True)
    if not hasattr(parameter, COUNTS_HERE):
        return _trainers_parameter_counts_here(parameter) if is_in_expert_group else None
    if getattr(parameter, ONLY_IN_EXPERT_GROUP, False) and not is_in_expert_group:
        return None  # reduced as a dense parameter, it has replicas on the other TP ranks
    return bool(getattr(parameter, COUNTS_HERE))


def _trainers_parameter_counts_here(parameter: Tensor) -> bool | None:
    """For one that has nothing but `allreduce=False`, as an adapter's. So upstream has it now."""
    from megatron.core import parallel_state

    if getattr(parameter, "tensor_model_parallel", False):
        return None
    if not parallel_state.model_parallel_is_initialized():
        return None
    return bool(parallel_state.get_expert_tensor_parallel_rank() == 0)


def wrap_copy(original: Function) -> Function:
    """The optimizers ask about their own copies and shards of a parameter."""

    def copy_tensor_model_parallel_attributes(
        destination_tensor: Tensor, source_tensor: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        counts_here = _counts_here(source_tensor)
        if counts_here is not None:
            setattr(destination_tensor, COUNTS_HERE, counts_here)
        return original(destination_tensor, source_tensor, *args, **kwargs)

    return copy_tensor_model_parallel_attributes


def wrap_is_not_duplicate(original: Function) -> Function:
    def param_is_not_tensor_parallel_duplicate(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        answer = original(param, *args, **kwargs)
        attributes = getattr(param, "__dict__", {})
        if attributes.get("allreduce", True) and attributes.keys().isdisjoint(NOT_PLAIN):
            return answer
        counts_here = _counts_here(param)
        if counts_here is not None and counts_here != answer and should_fix(ID, MESSAGE):
            return counts_here
        return answer

    return param_is_not_tensor_parallel_duplicate


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The gradient norm of an MoE model at TP>1 is too low, and differs between ranks",
    example="At TP=2, EP=2 and expert TP=1, gradients 3 and 4 in the two ranks' experts give norm "
    "3. It should be 5.",
    checkpoints="Existing checkpoints still load, but hold weights trained with wrong "
    "clipping. Without the distributed optimizer, ranks clipped differently, so their "
    "replicas drifted apart.",
    affected={"megatron-core": Releases("0.10", fixed_in="0.19")},
    requires="num_experts",
    triggers=[
        When(
            "tensor_model_parallel_size > 1 and moe_grouped_gemm and "
            "not moe_use_legacy_grouped_gemm",
            transformer_engine=Releases("2.13"),
        ),
        When(
            "add_bias_linear and expert_model_parallel_size > 1 and "
            "expert_tensor_parallel_size != tensor_model_parallel_size and "
            "(transformer_impl == 'local' or moe_grouped_gemm or not use_cpu_initialization)"
        ),
        When(
            "expert_model_parallel_size > 1 and expert_tensor_parallel_size != "
            "tensor_model_parallel_size",
            only_if="the trainer adds expert parameters of its own, as LoRA does",
        ),
    ],
    check_finds=("norm",),
    targets=[
        *constructor_targets(wrap_layer),
        Target(
            wrap_copy,
            f"{LAYERS}:copy_tensor_model_parallel_attributes(destination_tensor, source_tensor)",
            innermost=True,
        ),
        Target(
            wrap_is_not_duplicate,
            f"{LAYERS}:param_is_not_tensor_parallel_duplicate(param)",
            innermost=True,
        ),
    ],
    report=f"{MEGATRON_LM}/pull/5916",
    upstream_commit="cd4afffa648426a959dc7cb1e24b5ce7d0c3ff54",
)
