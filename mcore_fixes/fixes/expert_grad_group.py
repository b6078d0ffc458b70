"""MoE experts' replicas drift apart at EP=1 when expert TP differs from TP.

A parameter is reduced over the expert data-parallel group if its `allreduce` is False, and the
layers set that only for EP>1. With another expert TP the dense group is the wrong one too: it
misses replicas, or mixes different shards. We set the flag once the layer is built.
"""

from __future__ import annotations

from typing import Any

from ..fix import Fix, Function, Releases, Target
from ..log import announce
from ._shared import LAYERS, MEGATRON_LM

ID = "expert-grad-group"


def wrap(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if getattr(self, "is_expert", original.__qualname__ == "GroupedMLP.__init__"):
            _use_expert_groups(self)

    return __init__


def _odd_expert_tp(layer: Any) -> int | None:
    """The layer's expert TP if it is not TP. By the groups, since a config can be stale."""
    from megatron.core import parallel_state as state

    group, dense = getattr(layer, "tp_group", None), {layer.config.tensor_model_parallel_size}
    if state.model_parallel_is_initialized():
        group = group or state.get_expert_tensor_parallel_group()
        dense.add(state.get_tensor_model_parallel_world_size())
    return group.size() if group and group.size() not in dense else None


def _use_expert_groups(layer: Any) -> None:
    expert_tp = _odd_expert_tp(layer)
    dense = [p for p in layer.parameters(recurse=False) if getattr(p, "allreduce", True)]
    if expert_tp is None or not dense:
        return
    announce(
        ID,
        f"expert TP is {expert_tp}, unlike TP, at EP=1; moved the experts' gradients to the "
        "expert data-parallel group. Optimizer state saved without this fix will not load.",
    )
    for parameter in dense:
        parameter.allreduce = False
        if hasattr(parameter, "sequence_parallel"):  # the bias of a row-parallel layer
            # The expert group spans the TP ranks, so a second sum over them would count twice.
            parameter.sequence_parallel = False
            if expert_tp == 1:
                # Else the gradient norm drops it as a duplicate on all but the first TP rank.
                parameter.tensor_model_parallel = True
                parameter.partition_dim, parameter.partition_stride = 0, 1
    if not hasattr(layer, "tp_group") and getattr(layer, "skip_bias_add", False):
        layer.explicit_expert_comm = True  # up to 0.12 it would also sum tokens over dense TP


FIX = Fix(
    id=ID,
    symptom="Expert gradients are not summed over replicas at EP=1 with another expert TP than TP",
    example="At TP=2, EP=1 and expert TP=1, an expert layer under DDP with inputs 1 and 10 on the "
    "two ranks gets gradients 1 and 10. Both should be 11.",
    targets=[
        Target(wrap, f"{LAYERS}:ColumnParallelLinear.__init__(self)"),
        Target(wrap, f"{LAYERS}:RowParallelLinear.__init__(self)"),
        Target(
            wrap, "megatron.core.transformer.moe.experts:GroupedMLP.__init__(self)", optional=True
        ),
    ],
    affected={"megatron-core": Releases("0.10", "0.18")},
    bug=f"{MEGATRON_LM}/pull/5916",
    upstream="fixed in megatron-core 0.19",
    limit="experts built from Transformer Engine or ModelOpt layers are left as they are",
)
