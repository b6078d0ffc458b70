"""Megatron-FSDP gets accumulated gradients wrong in a group of one rank, as experts at EP=DP.

With sharded gradients it reduces after every microbatch. A larger group reduces a bucket with the
new gradient, but a group of one reduces its accumulator, so that earlier microbatches are scaled,
or added, again. We have such a group keep its gradients as a larger one does.
"""

from __future__ import annotations

import sys
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Fix, Function, Releases, Target
from .._upstream import MEGATRON_LM
from ._packages import PACKAGES

ID = "fsdp-lone-rank-grad"
SHARDING_GRADIENTS = ("optim_grads", "optim_grads_params")


def wrap(original: Function) -> Function:
    def __init__(self: Any, ddp_config: Any, *args: Any, **kwargs: Any) -> None:
        if _is_lone_accumulator(self, ddp_config, kwargs) and acts(
            ID, "a one-rank group was to reduce its accumulator each time; gave it a bucket"
        ):
            kwargs["is_data_distributed"] = True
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
    """Fixed releases ask, for each parameter, and need a lone group to keep its accumulator."""
    from unittest import mock

    fsdp = sys.modules[f"{package}.megatron_fsdp"].MegatronFSDP
    if not hasattr(fsdp, "_reduces_grad_every_backward"):
        return True
    model = mock.MagicMock()
    model._sharding_strategy_for_param.return_value = SHARDING_GRADIENTS[0]
    buffer = model.grad_reduce_pipeline.get_fsdp_buffer.return_value
    buffer.data_parallel_group.size.return_value = 1
    return fsdp._reduces_grad_every_backward(model, mock.MagicMock()) is True


FIX = Fix(
    id=ID,
    symptom="Megatron-FSDP accumulates gradients wrongly in a one-rank group, as for experts at "
    "EP=DP",
    example="Four microbatches of gradient 1 in a one-rank group that is scaled by 0.5, as experts "
    "at EP=DP=2 are, give 0.94 or 4. They should give 2.",
    targets=[
        Target(
            wrap, f"{package}.param_and_grad_buffer:DataParallelBuffer.__init__(self, ddp_config)"
        )
        for package in PACKAGES.values()
    ],
    affected={"megatron-core": Releases("0.14", "0.19"), "megatron-fsdp": Releases("0.1")},
    bug=f"{MEGATRON_LM}/issues/6660",
    upstream="fixed in megatron-core 0.20",
    trigger="use_megatron_fsdp and 'optim_grads' in data_parallel_sharding_strategy and "
    "(data_parallel_size * context_parallel_size == 1 or num_experts and "
    "expert_model_parallel_size * expert_tensor_parallel_size == data_parallel_size * "
    "context_parallel_size * tensor_model_parallel_size)",
)
