"""Fully reshardable optimizer checkpoints are corrupt if the gradients lie in several buckets.

The state is gathered without the padding at the end of each bucket, and then cut into parameters
at offsets that include it. Where a probe shows that, `param_index_map` loses the padding for that
call.
"""

from __future__ import annotations

from contextlib import ExitStack
from itertools import accumulate
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Dict, Tuple

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, replacing_attribute
from .._probing import probe
from .._upstream import DISTRIBUTED_OPTIMIZER, MEGATRON_LM

if TYPE_CHECKING:
    from torch.nn import Parameter

    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBuffer as Buffer
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    IndexMap = Dict[Parameter, Tuple[int, int, int]]  # each parameter's start, end and bucket

ID = "optimizer-checkpoint-padding"
MESSAGE = (
    "Megatron would cut the gathered optimizer state at offsets that include the buckets' padding, "
    "and so save it corrupted. The fix uses the true offsets. Checkpoints that were saved without "
    "the fix hold corrupt optimizer state."
)
GATHER = "get_parameter_state_dp_zero"


def wrap(original: Function) -> Function:
    def sharded_state(self: DistributedOptimizer, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(("model_sharded_state_dict", "is_loading"), args, kwargs)
        # For loading, the slices are only somewhere to put the values.
        if not _is_at_risk(self, original) or arguments.get("is_loading"):
            return original(self, *args, **kwargs)
        gather = getattr(self, GATHER)
        with ExitStack() as until_saved:

            def gather_and_correct_offsets(*args: Any, **kwargs: Any) -> Any:
                state = gather(*args, **kwargs)
                for buffer in _find_buffers_gathered_unpadded(self, state) or ():
                    if should_fix(ID, MESSAGE):
                        index_map = _without_padding(buffer)
                        until_saved.enter_context(
                            replacing_attribute(buffer, "param_index_map", index_map)
                        )
                return state

            with replacing_attribute(self, GATHER, gather_and_correct_offsets):
                return original(self, *args, **kwargs)

    return sharded_state


def _padding_before_each_bucket(buffer: Buffer) -> list[int]:
    paddings = [bucket.grad_data.numel() - bucket.numel_unpadded for bucket in buffer.buckets]
    return [0, *accumulate(paddings[:-1])]


def _without_padding(buffer: Buffer) -> IndexMap:
    padding = _padding_before_each_bucket(buffer)
    return {
        parameter: (start - padding[bucket], end - padding[bucket], bucket)
        for parameter, (start, end, bucket) in buffer.param_index_map.items()
    }


@never_raises(ID)
def _is_at_risk(optimizer: DistributedOptimizer, sharded_state: Function) -> bool:
    is_padded = any(any(_padding_before_each_bucket(buffer)) for buffer in optimizer.buffers)
    return is_padded and bool(_cuts_at_padded_offsets(sharded_state))


@never_raises(ID)
def _find_buffers_gathered_unpadded(
    optimizer: DistributedOptimizer, state: dict[int, Any] | None
) -> list[Buffer]:
    if not state:  # only the first DP rank gets it
        return []
    found = []
    for index, buffer in enumerate(optimizer.buffers):
        [tensors] = state[index].values()
        is_unpadded = len(tensors["param"]) == buffer.numel_unpadded  # unless a trainer pads it
        if is_unpadded and any(_padding_before_each_bucket(buffer)):
            found.append(buffer)
    return found


@probe(ID)
def _cuts_at_padded_offsets(sharded_state: Function) -> bool:
    """The gathered values are 0, 1, 2. After one value of padding, offset 2 should give the 1."""
    import torch

    from megatron.core.dist_checkpointing import ShardedTensor

    values = torch.arange(3.0, device="cpu")
    parameter = values[:1]
    bucket = SimpleNamespace(grad_data=values[:2], numel_unpadded=1)
    buffer = SimpleNamespace(buckets=[bucket] * 2, param_index_map={parameter: (2, 3, 1)})
    optimizer = SimpleNamespace(buffers=[buffer], gbuf_ranges=[{"type": None}])
    setattr(optimizer, GATHER, lambda **unused: {0: {"type": {"param": values}}})
    model = {"weight": ShardedTensor.from_rank_offsets("weight", parameter)}
    state = sharded_state(optimizer, model, is_loading=False, metadata={})
    return bool(state[0]["param"].data == 2)


FIX = Fix(
    id=ID,
    damage=Damage.CORRUPT_FILE,
    symptom="Fully reshardable optimizer checkpoints are corrupt with several gradient buckets",
    example="At DP=2 with three buckets of 192 values, 2 of the 3 saved master weights are not "
    "the model's. All should be.",
    checkpoints="The optimizer state in a checkpoint from an affected run is corrupt, and "
    "loads without an error. Its model weights are sound.",
    affected={"megatron-core": Releases("0.15", fixed_in="0.20")},
    requires="use_distributed_optimizer and dist_ckpt_optim_fully_reshardable",
    triggers=[
        When(
            "overlap_grad_reduce or pipeline_model_parallel_size > 1",
            only_if="a gradient bucket other than the last is padded",
        )
    ],
    check_finds=("update", "replicas", "not-finite"),
    targets=[
        Target(
            wrap,
            f"{DISTRIBUTED_OPTIMIZER}.sharded_param_state_fully_reshardable"
            "(self, model_sharded_state_dict, is_loading)",
            innermost=True,
        )
    ],
    report=f"{MEGATRON_LM}/pull/5077",
    upstream_commit="32a03b77c560f5f90115d49b59e4f1809a34726f",
)
