"""At TP>1 without sequence parallelism, GatedDeltaNet's output norm gets a part of its gradient.

All heads share that norm's weight, and each TP rank has only some of the heads. We sum the
gradient over TP as late as we can, unless it is the same on all ranks because other code has.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Sequence

from ...engine.gate import never_raises, should_fix, should_fix_uncounted
from ...fix import Damage, Fix, Function, Releases, Target, When
from .. import _optimizers, _summing
from .._calls import Arguments, list_modules
from .._upstream import FINALIZE, MEGATRON_LM

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.nn import Module, Parameter

    from megatron.core.transformer import TransformerConfig

ID = "gdn-norm-gradient"
LAYERS_MODULE = "megatron.core.ssm.gated_delta_net"
MESSAGE = (
    "The gradient of GatedDeltaNet's out_norm covers only this TP rank's heads. The fix "
    "sums it over TP, unless the trainer does."
)


def wrap(original: Function) -> Function:
    def all_reduce_over_tp(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        arguments = Arguments(("model", "config", "tp_group"), args, kwargs)
        model = arguments.get("model")
        parameters = _find_unreduced(model, arguments.get("config"))
        if parameters and _should_fix(parameters):
            _summing.do_last(ID, model[0], partial(_sum, parameters, arguments.get("tp_group")))
        return result

    return all_reduce_over_tp


def _should_fix(parameters: list[Parameter]) -> bool:
    if all(getattr(each, "sum_gradients_across_tp_domain", False) for each in parameters):
        return should_fix_uncounted(ID)  # a backport of upstream's fix, if it is complete
    return should_fix(ID, MESSAGE)


@never_raises(ID)
def _find_unreduced(model: Sequence[Module], config: TransformerConfig) -> list[Parameter]:
    if config.tensor_model_parallel_size == 1:
        return []
    return [
        parameter
        for chunk in model
        for layer in list_modules(chunk, _is_sharded_layer)
        for parameter in layer.get_submodule("out_norm").parameters()
        if parameter.requires_grad
        and _gradient_of(parameter) is not None
        and not (config.sequence_parallel and getattr(parameter, "sequence_parallel", False))
    ]


def _is_sharded_layer(layer: Module) -> bool:
    is_gdn = any(base.__module__.startswith(LAYERS_MODULE) for base in type(layer).__mro__)
    return is_gdn and getattr(layer, "tp_size", 1) > 1


def _gradient_of(parameter: Parameter) -> Any:
    gradient = getattr(parameter, "main_grad", parameter.grad)
    return getattr(gradient, "_local_tensor", gradient)  # under FSDP, this rank's shard


def _sum(parameters: list[Parameter], tp_group: ProcessGroup | None) -> None:
    from megatron.core import parallel_state

    gradients = [each for each in map(_gradient_of, parameters) if each is not None]
    if gradients:  # or the trainer has dropped them since
        group = tp_group or parallel_state.get_tensor_model_parallel_group()
        _summing.sum_unless_equal(gradients, group)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="GatedDeltaNet's output norm gets only one TP rank's part of its gradient",
    example="At TP=2, the two ranks' heads give the norm's weight the gradients 3 and 4, and each "
    "rank keeps its own. Both should have 7.",
    checkpoints="Existing checkpoints still load, but hold weights trained with this bug. The TP "
    "ranks' copies of out_norm drifted apart, and a distributed checkpoint keeps only the first "
    "rank's.",
    affected={"megatron-core": Releases("0.16", fixed_in="0.21")},
    triggers=[When("gated_delta_net and tensor_model_parallel_size > 1 and not sequence_parallel")],
    check_finds=("gradient", "replicas"),
    targets=[
        Target(wrap, f"{FINALIZE}:_allreduce_non_tensor_model_parallel_grads(model, config)"),
        *_optimizers.TARGETS,
    ],
    report=f"{MEGATRON_LM}/issues/7452",
)
