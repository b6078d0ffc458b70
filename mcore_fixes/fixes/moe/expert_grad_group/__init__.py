"""MoE experts' replicas drift apart at EP=1 when expert TP differs from TP.

A parameter is reduced over the expert DP group if its `allreduce` is False, and the layers set that
only for EP>1. With another expert TP the dense group is the wrong one too: it misses replicas, or
mixes different shards. We clear `allreduce` once the layer is built. The experts then get an
optimizer of their own, which `resuming` deals with.

A trainer's own cure is to mark the weights `sequence_parallel`, which it can do only after the
layer is built. So we look again when DDP is built, and undo our change if it has.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ....engine.gate import is_on, never_raises, should_fix
from ....fix import Damage, Fix, Function, Releases, Target, When
from ... import _optimizers, _summing
from ..._calls import Arguments
from ..._upstream import FINALIZE, GROUPED_MLP, MEGATRON_LM, OPTIMIZER, SERIALIZATION
from .._experts import ExpertLayout, constructor_targets, find_expert_layout
from . import resuming
from .resuming import ID

if TYPE_CHECKING:
    from torch.nn import Module, Parameter

DISTRIBUTED = "megatron.core.distributed"
MOVE = "_mcore_fixes_expert_move"  # a layer's attribute, until DDP is built
WATCHED = "_mcore_fixes_watched_experts"  # DDP's attribute, until its first step
CHANGED = (
    "allreduce",
    "sequence_parallel",
    "tensor_model_parallel",
    "partition_dim",
    "partition_stride",
)
WRONG_GROUP = (
    "Megatron would reduce an expert's gradient over the dense DP group, so its replicas would "
    "drift apart. The fix uses the expert DP group, which gives the experts their own optimizer."
)
MIXES_TOKENS = (
    "An expert layer would all-reduce different tokens over the dense TP group. The fix skips that "
    "all-reduce."
)


class Move(NamedTuple):
    """Of one layer's parameters, to the expert group."""

    attributes_before: dict[str, dict[str, object]]  # by the parameter's name
    replicas_in_tp_group: int


def wrap_layer(original: Function) -> Function:
    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _correct(self, kwargs)

    return __init__


def wrap_grouped_mlp(original: Function) -> Function:
    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _correct(self, {"is_expert": True})

    return __init__


def _correct(layer: Any, arguments: dict[str, Any]) -> None:
    layout = _find_layout_unlike_dense(layer, arguments)
    if layout is None:
        return
    if _mixes_tokens(layer) and should_fix(ID, MIXES_TOKENS):
        layer.explicit_expert_comm = True
    parameters = _find_parameters_in_wrong_group(layer, layout)
    if not parameters:
        return
    before = {
        name: {key: value for key, value in vars(parameter).items() if key in CHANGED}
        for name, parameter in parameters.items()
    }
    replicas = layer.config.tensor_model_parallel_size // layout.expert_tp_group.size()
    vars(layer)[MOVE] = Move(before, replicas)
    if is_on(ID):
        for parameter in parameters.values():
            _move_to_expert_group(parameter, layout)


def wrap_data_parallel(original: Function) -> Function:
    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        for layer in _find_moved_layers([*args, *kwargs.values()]):
            move: Move = vars(layer).pop(MOVE)
            parameters = {name: getattr(layer, name) for name in move.attributes_before}
            if _is_summed_by_the_trainer(layer):
                for name, parameter in parameters.items():
                    _undo_move(parameter, move.attributes_before[name])
            elif should_fix(ID, WRONG_GROUP) and move.replicas_in_tp_group > 1:
                _, watched = vars(self).setdefault(WATCHED, (move.replicas_in_tp_group, []))
                watched += parameters.values()
        original(self, *args, **kwargs)

    return __init__


def _find_moved_layers(arguments: list[object]) -> list[Module]:
    import torch

    models = [each for each in arguments if isinstance(each, torch.nn.Module)]
    return [layer for model in models for layer in model.modules() if MOVE in vars(layer)]


def _is_summed_by_the_trainer(layer: Any) -> bool:
    weights = [p for p in layer.parameters(recurse=False) if p.dim() > 1]
    is_marked = any(getattr(weight, "sequence_parallel", False) for weight in weights)
    return is_marked and layer.config.sequence_parallel


def _undo_move(parameter: Parameter, before: dict[str, object]) -> None:
    attributes = vars(parameter)
    is_marked = attributes.get("sequence_parallel") or before.get("sequence_parallel")
    for key in CHANGED:
        attributes.pop(key, None)
    attributes.update(before, sequence_parallel=bool(is_marked))


def wrap_finalize(original: Function) -> Function:
    def finalize_model_grads(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _watch_first_step(Arguments(["model"], args, kwargs).get("model"))
        return result

    return finalize_model_grads


@never_raises(ID)
def _watch_first_step(model: list[Module]) -> None:
    import torch

    from megatron.core import distributed, parallel_state

    for chunk in model:
        if WATCHED not in vars(chunk) or torch.cuda.is_current_stream_capturing():
            continue  # looking takes a synchronisation, which would end a capture
        replicas, parameters = vars(chunk).pop(WATCHED)
        trained = [parameter for parameter in parameters if hasattr(parameter, "main_grad")]
        if trained and isinstance(chunk, distributed.DistributedDataParallel):
            tp_group = parallel_state.get_tensor_model_parallel_group()
            _summing.stop_at_a_second_sum(ID, chunk, trained, tp_group, replicas)


@never_raises(ID)
def _find_layout_unlike_dense(layer: Any, arguments: dict[str, Any]) -> ExpertLayout | None:
    layout = find_expert_layout(layer, arguments)
    if layout is None or layer.config.expert_model_parallel_size > 1:
        return layout
    return None if layout.has_dense_tp_size else layout


def _mixes_tokens(layer: Any) -> bool:
    """Up to 0.12 a local layer has no `tp_group`, and without this flag takes the dense one."""
    uses_dense_group = getattr(layer, "explicit_expert_comm", None) is False
    return uses_dense_group and not hasattr(layer, "tp_group") and layer.skip_bias_add


@never_raises(ID)
def _find_parameters_in_wrong_group(layer: Any, layout: ExpertLayout) -> dict[str, Parameter]:
    config, expert_tp_size = layer.config, layout.expert_tp_group.size()
    divides_dense_tp = all(size % expert_tp_size == 0 for size in layout.dense_tp_sizes)
    # Without sequence parallelism the TP ranks see the same tokens, which must count once.
    if divides_dense_tp and not config.sequence_parallel and config.expert_model_parallel_size == 1:
        return {}
    return {
        name: parameter
        for name, parameter in layer.named_parameters(recurse=False)
        if getattr(parameter, "allreduce", True)
    }


def _move_to_expert_group(parameter: Parameter, layout: ExpertLayout) -> None:
    attributes = vars(parameter)
    attributes.update(allreduce=False)
    if "sequence_parallel" in attributes:  # the bias of a row-parallel layer
        # The expert DP group spans the TP ranks, so another all-reduce over them would count twice.
        attributes.update(sequence_parallel=False)
        if layout.expert_tp_group.size() == 1:
            # Else the gradient norm drops it as a duplicate on all but the first TP rank.
            attributes.update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Expert gradients are not summed over replicas at EP=1 with another expert TP than TP",
    example="At TP=2 with sequence parallelism, EP=1 and expert TP=1, an expert layer under DDP "
    "with inputs 1 and 10 on the two ranks gets gradients 1 and 10. Both should be 11.",
    checkpoints="In an affected run the experts' replicas drifted apart, and a distributed "
    "checkpoint keeps only one of them. Its weights load with the fix. Its optimizer state "
    "loads only from megatron-core 0.14, and only if it can be resharded.",
    affected={"megatron-core": Releases("0.10", fixed_in="0.19")},
    requires="num_experts",
    triggers=[
        When(
            "expert_model_parallel_size == 1 and sequence_parallel and "
            "expert_tensor_parallel_size != tensor_model_parallel_size"
        ),
        When(
            "expert_model_parallel_size == 1 and "
            "expert_tensor_parallel_size > tensor_model_parallel_size"
        ),
        When(
            "expert_model_parallel_size > 1 and add_bias_linear and use_cpu_initialization and "
            "transformer_impl != 'local' and not moe_grouped_gemm"
        ),
    ],
    patch_needs=("expert-grad-norm", "expert-row-bias"),
    check_finds=("gradient", "replicas"),
    targets=[
        *constructor_targets(wrap_layer),
        Target(wrap_grouped_mlp, f"{GROUPED_MLP}.__init__(self)", optional=True),
        Target(
            wrap_data_parallel,
            f"{DISTRIBUTED}.distributed_data_parallel:DistributedDataParallel.__init__(self)",
            f"{DISTRIBUTED}.data_parallel_base:_BaseDataParallel.__init__(self)",  # for FSDP
        ),
        Target(wrap_finalize, f"{FINALIZE}:finalize_model_grads(model)"),
        *_optimizers.TARGETS,
        Target(
            resuming.wrap_load_state_dict,
            f"{OPTIMIZER}:ChainedOptimizer.load_state_dict(self, state_dict)",
            optional=True,
        ),
        Target(
            resuming.wrap_load,
            f"{SERIALIZATION}:load(sharded_state_dict, checkpoint_dir)",
            optional=True,
        ),
    ],
    needs=("expert-grad-norm",),
    report=f"{MEGATRON_LM}/pull/5916",
    upstream_commit="cd4afffa648426a959dc7cb1e24b5ce7d0c3ff54",
    limit="Experts built from ModelOpt layers are not cured.",
)
