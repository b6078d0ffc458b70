"""Megatron-FSDP gets accumulated gradients wrong in a group of one rank, as experts at EP=DP.

With sharded gradients it reduces after every microbatch. A larger group reduces a bucket with the
new gradient, but a group of one reduces its accumulator, so that earlier microbatches are scaled,
or added, again. We have such a group keep its gradients as a larger one does. From 0.20
it reduces only once, and is left alone, unless the model synchronises after each microbatch.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM
from ._packages import PACKAGES

ID = "fsdp-lone-rank-grad"
OURS = "_mcore_fixes_has_a_bucket"
SHARDING_GRADIENTS = ("optim_grads", "optim_grads_params")
_building = threading.local()  # its `always_syncs` is of the model whose buffers are being made


def wrap_model(original: Function) -> Function:
    def __init__(*args: Any, **kwargs: Any) -> None:
        _building.always_syncs = kwargs.get("sync_model_each_microbatch") is True
        try:
            original(*args, **kwargs)
        finally:
            _building.always_syncs = False

    return __init__


def wrap_question(original: Function) -> Function:
    def reduces_every_time(self: Any, param: Any, *args: Any, **kwargs: Any) -> Any:
        answer = original(self, param, *args, **kwargs)
        return True if answer is False and _has_a_bucket(self, param) else answer

    return reduces_every_time


@inspection(ID)
def _has_a_bucket(model: Any, param: Any) -> bool:
    """Such a bucket is overwritten by the next microbatch."""
    if not param.requires_grad:
        return False
    index = model.param_and_grad_buffer.param_to_param_group[param]
    return vars(model.grad_reduce_pipeline.get_fsdp_buffer(index)).get(OURS) is True


def wrap_buffer(original: Function) -> Function:
    def __init__(self: Any, ddp_config: Any, *args: Any, **kwargs: Any) -> None:
        if _is_lone_accumulator(self, ddp_config, kwargs) and acts(
            ID, "a one-rank group was to reduce its accumulator each time; gave it a bucket"
        ):
            kwargs["is_data_distributed"] = vars(self)[OURS] = True
        original(self, ddp_config, *args, **kwargs)

    return __init__


@inspection(ID)
def _is_lone_accumulator(buffer: Any, ddp_config: Any, arguments: Any) -> bool:
    if "gradient_scaling_factor" not in arguments or arguments["is_data_distributed"]:
        return False
    is_sharded = ddp_config.data_parallel_sharding_strategy in SHARDING_GRADIENTS
    is_lone = is_sharded and arguments["data_parallel_group"].size() == 1
    return is_lone and _reduces_every_time(type(buffer).__module__.rpartition(".")[0])


def _reduces_every_time(package: str) -> bool:
    """Newer releases ask this for each parameter."""
    from unittest import mock

    fsdp = sys.modules[f"{package}.megatron_fsdp"].MegatronFSDP
    if getattr(_building, "always_syncs", False) or not hasattr(
        fsdp, "_reduces_grad_every_backward"
    ):
        return True
    model = mock.MagicMock()
    model._sharding_strategy_for_param.return_value = SHARDING_GRADIENTS[0]
    buffer = model.grad_reduce_pipeline.get_fsdp_buffer.return_value
    buffer.data_parallel_group.size.return_value = 1
    return fsdp._reduces_grad_every_backward(model, mock.MagicMock()) is True


ALWAYS_REDUCES = Releases(fixed_in="0.20")
IS_ONLY_REPLICA = "data_parallel_size * context_parallel_size == 1"
EXPERTS_HAVE_ONE_REPLICA = (
    "num_experts and expert_model_parallel_size * expert_tensor_parallel_size == "
    "data_parallel_size * context_parallel_size * tensor_model_parallel_size"
)
SYNCS_EACH_MICROBATCH = "the trainer syncs gradients after each microbatch, as fully_shard does"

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
        Target(wrap, f"{package}.{place}", optional=wrap is wrap_question)
        for package in PACKAGES.values()
        for wrap, place in (
            (wrap_buffer, "param_and_grad_buffer:DataParallelBuffer.__init__(self, ddp_config)"),
            (wrap_model, "megatron_fsdp:MegatronFSDP.__init__(self)"),
            (wrap_question, "megatron_fsdp:MegatronFSDP._reduces_grad_every_backward(self, param)"),
        )
    ],
    report=f"{MEGATRON_LM}/issues/6660",
    upstream_note="pending for sync_model_each_microbatch; otherwise fixed in megatron-core "
    f"{ALWAYS_REDUCES.fixed_in}",
)
