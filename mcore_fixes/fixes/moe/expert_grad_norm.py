"""The gradient norm leaves expert parameters out, or counts them twice, so clipping is wrong.

To count each parameter once, Megatron drops those not marked as sharded on all but the first rank
of the dense TP group. For experts that is the wrong group, and from 2.13 Transformer Engine no
longer marks grouped weights. We note on each expert parameter, as its layer is built, whether this
rank has to count it. The mark `tensor_model_parallel` stays: checkpoints and refit read it.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import LAYERS, MEGATRON_LM
from ._experts import after_each_layer, is_row_bias, tp_groups

ID = "expert-grad-norm"
NOTE = (
    "_mcore_fixes_counts_here"  # (whether it does, whether that holds in the dense optimizer too)
)


def wrap_layer(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _note_parameters(self, kwargs)

    return __init__


@inspection(ID)
def _note_parameters(layer: Any, arguments: Any) -> None:
    group, dense = tp_groups(layer, arguments)
    if group is not None:
        for name, parameter in layer.named_parameters(recurse=False):
            counts = group.rank() == 0 or not is_row_bias(layer, name)
            setattr(parameter, NOTE, (counts, group.size() in dense))


@inspection(ID)
def _counts_here(parameter: Any) -> bool | None:
    parameter = getattr(parameter, "orig_param", parameter)  # as Megatron-FSDP keeps it
    counts, when_dense = getattr(parameter, NOTE, (None, True))
    # Whoever reduces it over the dense group despite another expert TP has replicas to drop.
    return counts if when_dense or not parameter.allreduce else None


def wrap_copy(original: Function) -> Function:
    def copy_attributes(destination_tensor: Any, source_tensor: Any, *args: Any, **kw: Any) -> Any:
        counts = _counts_here(source_tensor)
        if counts is not None:  # the optimizers ask about their own copies and shards
            setattr(destination_tensor, NOTE, (counts, True))
        return original(destination_tensor, source_tensor, *args, **kw)

    return copy_attributes


def wrap_question(original: Function) -> Function:
    def is_not_duplicate(param: Any, *args: Any, **kwargs: Any) -> Any:
        answer, counts = original(param, *args, **kwargs), _counts_here(param)
        if counts not in (None, answer) and acts(
            ID, "an expert's parameter was miscounted in the gradient norm; counted it once"
        ):
            return counts
        return answer

    return is_not_duplicate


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
            "tensor_model_parallel_size > 1 and moe_grouped_gemm",
            transformer_engine=Releases("2.13"),
        ),
        When(
            "add_bias_linear and expert_model_parallel_size > 1 and "
            "expert_tensor_parallel_size != tensor_model_parallel_size"
        ),
    ],
    targets=[
        *after_each_layer(wrap_layer),
        Target(
            wrap_copy,
            f"{LAYERS}:copy_tensor_model_parallel_attributes(destination_tensor, source_tensor)",
            innermost=True,
        ),
        Target(
            wrap_question, f"{LAYERS}:param_is_not_tensor_parallel_duplicate(param)", innermost=True
        ),
    ],
    report=f"{MEGATRON_LM}/pull/5916",
    upstream_commit="cd4afffa648426a959dc7cb1e24b5ce7d0c3ff54",
)
