"""The gradient norm counts a duplicated linear layer once for each TP rank, so clipping is wrong.

Transformer Engine sets `tensor_model_parallel` on every linear weight, and Megatron leaves it on
those that are whole on each rank, such as MLA's down projections. We have only the first TP rank
count them. From 0.17 Megatron takes the mark off, but `reset_parameters` puts it back.
`tensor_model_parallel` stays, because weight export and LoRA read it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from .._optimizers import GET_PARAM_GROUPS, find_chunks
from .._upstream import LAYERS, TE_LAYERS

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module

ID = "duplicated-linear-norm"
MESSAGE = (
    "The gradient norm counts the weight of a duplicated TELinear once for each TP rank. The fix "
    "counts it once."
)
IS_DUPLICATED = "_mcore_fixes_is_duplicated_over_tp"  # a layer's attribute, and a parameter's


def wrap_layer(original: Function) -> Function:
    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if kwargs.get("parallel_mode") == "duplicated" and not kwargs.get("is_expert"):
            for holder in (self, *self.parameters()):
                setattr(holder, IS_DUPLICATED, True)

    return __init__


def wrap_param_groups(original: Function) -> Function:
    """Only now are the parameters final: leaving the meta device replaces them."""

    def _get_param_groups(*args: Any, **kwargs: Any) -> Any:
        layers = [layer for chunk in find_chunks(args, kwargs) for layer in chunk.modules()]
        for layer in layers:
            if IS_DUPLICATED in vars(layer):
                for parameter in layer.parameters():
                    setattr(parameter, IS_DUPLICATED, True)
        return original(*args, **kwargs)

    return _get_param_groups


@never_raises(ID)
def _is_duplicated(parameter: Tensor) -> bool:
    original = getattr(parameter, "orig_param", parameter)  # as Megatron-FSDP keeps it
    return getattr(parameter, IS_DUPLICATED, False) or getattr(original, IS_DUPLICATED, False)


def wrap_copy(original: Function) -> Function:
    """The optimizers ask about their own copies and shards of a parameter."""

    def copy_tensor_model_parallel_attributes(
        destination_tensor: Tensor, source_tensor: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if _is_duplicated(source_tensor):
            setattr(destination_tensor, IS_DUPLICATED, True)
        return original(destination_tensor, source_tensor, *args, **kwargs)

    return copy_tensor_model_parallel_attributes


def wrap_is_not_duplicate(original: Function) -> Function:
    def param_is_not_tensor_parallel_duplicate(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        counts_here = original(param, *args, **kwargs)
        if not (counts_here and _is_duplicated(param)):
            return counts_here
        tp_group = Arguments(["tp_group"], args, kwargs).get("tp_group")
        return not (_get_tp_rank(tp_group) and should_fix(ID, MESSAGE))

    return param_is_not_tensor_parallel_duplicate


@never_raises(ID)
def _get_tp_rank(tp_group: ProcessGroup | None) -> int:
    from megatron.core import parallel_state

    if tp_group is None:
        return int(parallel_state.get_tensor_model_parallel_rank())
    return tp_group.rank()


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The gradient norm of an MLA model at TP>1 is too high on Transformer Engine's layers",
    example="At TP=2, gradients 3 in a duplicated layer and 4 in a sharded one give norm 5.83. It "
    "should be 5.",
    checkpoints="Existing checkpoints still load, but hold weights that were trained with too "
    "much clipping.",
    affected={"megatron-core": Releases("0.11")},
    requires="tensor_model_parallel_size > 1 and transformer_impl != 'local'",
    triggers=[
        When("multi_latent_attention", releases=Releases("0.14", fixed_in="0.17")),
        When("moe_latent_size", releases=Releases("0.16", fixed_in="0.17")),
        When(
            releases=Releases(fixed_in="0.17"),
            only_if="the trainer builds a TELinear with parallel_mode='duplicated' of its own",
        ),
        When(
            "multi_latent_attention or moe_latent_size",
            releases=Releases("0.17"),
            only_if="the trainer calls reset_parameters on the layers, as after the meta device",
        ),
    ],
    check_finds=("norm",),
    targets=[
        Target(wrap_layer, f"{TE_LAYERS}:TELinear.__init__(self)"),
        Target(wrap_param_groups, GET_PARAM_GROUPS),
        Target(
            wrap_copy,
            f"{LAYERS}:copy_tensor_model_parallel_attributes(destination_tensor, source_tensor)",
            innermost=True,
        ),
        Target(
            wrap_is_not_duplicate,
            f"{LAYERS}:param_is_not_tensor_parallel_duplicate(param)",
            only_if=f"param.{IS_DUPLICATED} param.orig_param",
            innermost=True,
        ),
    ],
    only_with="transformer-engine",
    upstream_note="fixed in megatron-core 0.17, but for layers whose parameters are reset",
)
