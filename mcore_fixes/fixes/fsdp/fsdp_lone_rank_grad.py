"""Megatron-FSDP gets accumulated gradients wrong in a group of one rank, as experts at EP=DP.

With sharded gradients it reduces after every microbatch. A larger group reduces a bucket with the
new gradient, but a group of one reduces its accumulator, so that earlier microbatches are scaled,
or added, again. We have such a group keep its gradients as a larger one does. From 0.20 it reduces
only once, and is left alone, unless the model syncs after each microbatch.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ...engine import unwrapping
from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, When
from .._calls import during
from .._upstream import MEGATRON_LM
from ._packages import in_both_packages

if TYPE_CHECKING:
    from torch.nn import Parameter

    from megatron.core.distributed import DistributedDataParallelConfig

ID = "fsdp-lone-rank-grad"
MESSAGE = (
    "In a data-parallel group of one rank, Megatron-FSDP would reduce its accumulated gradient "
    "again after each microbatch. The fix gives that group a bucket, as larger groups have."
)
MODEL, BUFFER = "megatron_fsdp:MegatronFSDP", "param_and_grad_buffer:DataParallelBuffer"
HAS_OUR_BUCKET = "_mcore_fixes_has_a_bucket"  # the buffer's attribute
REDUCES_EVERY_BACKWARD = "_reduces_grad_every_backward"  # from 0.20
STRATEGIES_THAT_SHARD_GRADS = ("optim_grads", "optim_grads_params")

ALWAYS_REDUCES = Releases(fixed_in="0.20")
IS_ONLY_REPLICA = "data_parallel_size * context_parallel_size == 1"
EXPERTS_HAVE_ONE_REPLICA = (
    "num_experts and expert_model_parallel_size * expert_tensor_parallel_size == "
    "data_parallel_size * context_parallel_size * tensor_model_parallel_size"
)
SYNCS_EACH_MICROBATCH = "the trainer syncs gradients after each microbatch, as fully_shard does"


_syncs_each_microbatch: ContextVar[bool] = ContextVar(ID, default=False)  # of the model being built


def wrap_model(original: Function) -> Function:
    def __init__(*args: Any, **kwargs: Any) -> None:
        with during(_syncs_each_microbatch, kwargs.get("sync_model_each_microbatch") is True):
            original(*args, **kwargs)

    return __init__


def wrap_buffer(original: Function) -> Function:
    def __init__(
        self: object, ddp_config: DistributedDataParallelConfig, *args: Any, **kwargs: Any
    ) -> None:
        if _is_lone_accumulator(self, ddp_config, kwargs) and should_fix(ID, MESSAGE):
            kwargs["is_data_distributed"] = True
            setattr(self, HAS_OUR_BUCKET, True)
        original(self, ddp_config, *args, **kwargs)

    return __init__


def wrap_reduces_every_backward(original: Function) -> Function:
    """A bucket has to be reduced at once, because the next microbatch overwrites it."""

    def reduces_grad_every_backward(
        self: object, param: Parameter, *args: Any, **kwargs: Any
    ) -> Any:
        answer = original(self, param, *args, **kwargs)
        if answer is False and _has_our_bucket(self, param):
            return True
        return answer

    return reduces_grad_every_backward


@never_raises(ID)
def _has_our_bucket(model: Any, param: Parameter) -> bool:
    if not param.requires_grad:
        return False
    bucket_id = model.param_and_grad_buffer.param_to_param_group[param]
    buffer = model.grad_reduce_pipeline.get_fsdp_buffer(bucket_id)
    return getattr(buffer, HAS_OUR_BUCKET, False) is True


@never_raises(ID)
def _is_lone_accumulator(
    buffer: object, ddp_config: DistributedDataParallelConfig, arguments: dict[str, Any]
) -> bool:
    is_gradient_buffer = "gradient_scaling_factor" in arguments
    if not is_gradient_buffer or arguments["is_data_distributed"]:
        return False
    if ddp_config.data_parallel_sharding_strategy not in STRATEGIES_THAT_SHARD_GRADS:
        return False
    package = type(buffer).__module__.rpartition(".")[0]
    return arguments["data_parallel_group"].size() == 1 and _reduces_lone_group_every_time(package)


def _reduces_lone_group_every_time(package: str) -> bool:
    from unittest import mock

    model_class = sys.modules[f"{package}.megatron_fsdp"].MegatronFSDP
    if _syncs_each_microbatch.get() or not hasattr(model_class, REDUCES_EVERY_BACKWARD):
        return True
    ask = unwrapping.look_beneath(
        getattr(model_class, REDUCES_EVERY_BACKWARD), REDUCES_EVERY_BACKWARD
    )
    model = mock.MagicMock()
    model._sharding_strategy_for_param.return_value = "optim_grads"
    buffer = model.grad_reduce_pipeline.get_fsdp_buffer.return_value
    buffer.data_parallel_group.size.return_value = 1
    return ask(model, mock.MagicMock()) is True


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Megatron-FSDP accumulates gradients wrongly in a one-rank group, as for experts at "
    "EP=DP",
    example="Four microbatches of gradient 1 in a one-rank group that is scaled by 0.5, as experts "
    "at EP=DP=2 are, give 0.94 or 4. They should give 2.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.14"), "megatron-fsdp": Releases("0.1")},
    requires="use_megatron_fsdp and 'optim_grads' in data_parallel_sharding_strategy",
    triggers=[
        When(IS_ONLY_REPLICA, releases=ALWAYS_REDUCES),
        When(EXPERTS_HAVE_ONE_REPLICA, releases=ALWAYS_REDUCES),
        When(IS_ONLY_REPLICA, only_if=SYNCS_EACH_MICROBATCH),
        When(EXPERTS_HAVE_ONE_REPLICA, only_if=SYNCS_EACH_MICROBATCH),
    ],
    targets=[
        *in_both_packages(wrap_buffer, f"{BUFFER}.__init__(self, ddp_config)"),
        *in_both_packages(wrap_model, f"{MODEL}.__init__(self)"),
        *in_both_packages(
            wrap_reduces_every_backward,
            f"{MODEL}.{REDUCES_EVERY_BACKWARD}(self, param)",
            optional=True,
        ),
    ],
    report=f"{MEGATRON_LM}/issues/6660",
    upstream_note="pending for sync_model_each_microbatch; otherwise fixed in megatron-core "
    f"{ALWAYS_REDUCES.fixed_in}",
)
