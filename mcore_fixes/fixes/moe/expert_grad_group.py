"""MoE experts' replicas drift apart at EP=1 when expert TP differs from TP.

A parameter is reduced over the expert data-parallel group if its `allreduce` is False, and the
layers set that only for EP>1. With another expert TP the dense group is the wrong one too: it
misses replicas, or mixes different shards. We set the flag once the layer is built. The experts
then get an optimizer of their own, so we also explain why older optimizer state does not load.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM
from ._experts import after_each_layer, tp_groups

ID = "expert-grad-group"
OLD_STATE = (
    f"mcore-fixes: {ID} has given the experts an optimizer of their own, and this optimizer state "
    "looks saved without it. Resume from the weights alone (--no-load-optim), or finish the run as "
    f"it was, with MCORE_FIXES_DISABLE={ID} and, on a patched image, "
    f"`mcore-fixes patch revert {ID}`."
)
_moved: set[int] = set()  # the expert TP sizes of the layers that we have moved


def wrap(original: Function, is_grouped_mlp: bool = False) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        found = _expert_tp_if_odd(self, {"is_expert": is_grouped_mlp, **kwargs})
        if found:
            _cure(self, *found)

    return __init__


def wrap_grouped_mlp(original: Function) -> Function:
    return wrap(original, is_grouped_mlp=True)


@inspection(ID)
def _expert_tp_if_odd(layer: Any, arguments: Any) -> tuple[int, bool] | None:
    """Unless experts lie as dense layers do: their TP, and whether the dense group is wrong."""
    group, dense = tp_groups(layer, arguments)
    has_ep = group is not None and layer.config.expert_model_parallel_size > 1
    if group is None or (group.size() in dense and not has_ep):
        return None
    # Without sequence parallelism the TP ranks see the same tokens, which must count once.
    is_wrong = has_ep or layer.config.sequence_parallel or any(tp % group.size() for tp in dense)
    # Someone's own cure: a weight with this mark is summed over TP afterwards.
    weights = [p for p in layer.parameters(recurse=False) if p.dim() > 1]
    return group.size(), is_wrong and not any(getattr(p, "sequence_parallel", 0) for p in weights)


def _cure(layer: Any, expert_tp: int, is_wrong: bool) -> None:
    # Up to 0.12, a local layer without this flag sums its tokens over the dense TP group.
    sums = not hasattr(layer, "tp_group") and getattr(layer, "explicit_expert_comm", None) is False
    if sums and layer.skip_bias_add and acts(ID, "an expert summed over dense TP; stopped that"):
        layer.explicit_expert_comm = True
    dense = [p for p in layer.parameters(recurse=False) if getattr(p, "allreduce", True)]
    if not (is_wrong and dense) or not acts(
        ID,
        "an expert's gradient was to be reduced as a dense layer's; moved it to the expert "
        "data-parallel group. Optimizer state saved without this fix will not load.",
    ):
        return
    _moved.add(expert_tp)
    for parameter in dense:
        parameter.allreduce = False
        if hasattr(parameter, "sequence_parallel"):  # the bias of a row-parallel layer
            # The expert group spans the TP ranks, so a second sum over them would count twice.
            parameter.sequence_parallel = False
            if expert_tp == 1:
                # Else the gradient norm drops it as a duplicate on all but the first TP rank.
                parameter.tensor_model_parallel = True
                parameter.partition_dim, parameter.partition_stride = 0, 1


def wrap_load_state(original: Function) -> Function:
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, state_dict, *args, **kwargs)
        except Exception as error:
            if _moved and _is_for_another_chain(state_dict, self):
                raise RuntimeError(OLD_STATE) from error
            raise

    return load_state_dict


@inspection(ID)
def _is_for_another_chain(state: Any, chain: Any) -> bool:
    wanted = set(range(len(chain.chained_optimizers)))
    return (
        len(wanted) > 1 and set(state if isinstance(state, dict) else range(len(state))) != wanted
    )


def wrap_load(original: Function) -> Function:
    def load(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except BaseException as error:  # as torch's CheckpointException is
            if _moved and "chained_" in str(error):  # how each optimizer's keys begin
                raise RuntimeError(OLD_STATE) from error
            raise

    return load


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Expert gradients are not summed over replicas at EP=1 with another expert TP than TP",
    example="At TP=2 with sequence parallelism, EP=1 and expert TP=1, an expert layer under DDP "
    "with inputs 1 and 10 on the two ranks gets gradients 1 and 10. Both should be 11.",
    checkpoints="In an affected run the experts' replicas drifted apart, and a distributed "
    "checkpoint keeps only one of them. Its weights load with the fix. Its optimizer state "
    "loads only if it is in a format that can be resharded.",
    affected={"megatron-core": Releases("0.10", fixed_in="0.19")},
    requires="num_experts and expert_model_parallel_size == 1",
    triggers=[
        When("sequence_parallel and expert_tensor_parallel_size != tensor_model_parallel_size"),
        When("expert_tensor_parallel_size > tensor_model_parallel_size"),
    ],
    targets=[
        *after_each_layer(wrap),
        Target(
            wrap_grouped_mlp,
            "megatron.core.transformer.moe.experts:GroupedMLP.__init__(self)",
            optional=True,
        ),
        Target(
            wrap_load_state,
            "megatron.core.optimizer.optimizer:ChainedOptimizer.load_state_dict(self, state_dict)",
            optional=True,
        ),
        Target(wrap_load, "megatron.core.dist_checkpointing.serialization:load", optional=True),
    ],
    needs=("expert-grad-norm",),
    report=f"{MEGATRON_LM}/pull/5916",
    upstream_commit="cd4afffa648426a959dc7cb1e24b5ce7d0c3ff54",
    limit="Experts built from ModelOpt layers are not cured.",
)
