"""Fully reshardable optimizer checkpoints are corrupt if the gradients lie in several buckets.

The state is gathered without the padding at the end of each bucket, and then cut into parameters
at offsets that include it. Where a probe shows that, the offsets lose the padding for that call.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import argument, replacing_attribute
from .._upstream import MEGATRON_LM, SHARDED_OPTIMIZER

ID = "optimizer-checkpoint-padding"
GATHER = "get_parameter_state_dp_zero"


def wrap(original: Function) -> Function:
    def sharded_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        # For loading, the slices are only somewhere to put the values.
        if not _is_at_risk(self, original) or argument(args, kwargs, 1, "is_loading"):
            return original(self, *args, **kwargs)
        gather = getattr(self, GATHER)
        with ExitStack() as stack:

            def gather_and_move(*given: Any, **options: Any) -> Any:
                state = gather(*given, **options)
                for buffer, places in _unpadded_places(self, state) or ():
                    if acts(
                        ID, "optimizer state was cut at padded offsets; cut it at the true ones"
                    ):
                        stack.enter_context(replacing_attribute(buffer, "param_index_map", places))
                return state

            stack.enter_context(replacing_attribute(self, GATHER, gather_and_move))
            return original(self, *args, **kwargs)

    return sharded_state


def _padding_before(buffer: Any) -> list[int]:
    return [0, *accumulate(b.grad_data.numel() - b.numel_unpadded for b in buffer.buckets[:-1])]


@inspection(ID)
def _is_at_risk(optimizer: Any, original: Function) -> bool:
    is_padded = any(_padding_before(buffer)[-1] for buffer in optimizer.buffers)
    return is_padded and _cuts_at_padded_offsets(original)


@inspection(ID)
def _unpadded_places(optimizer: Any, state: Any) -> list[tuple[Any, dict[Any, Any]]]:
    found = []
    for index, buffer in enumerate(optimizer.buffers if state else ()):
        [tensors], shifts = state[index].values(), _padding_before(buffer)
        if (
            shifts[-1] and len(tensors["param"]) == buffer.numel_unpadded
        ):  # or someone has padded it
            places = buffer.param_index_map.items()
            found.append(
                (buffer, {p: (a - shifts[n], b - shifts[n], n) for p, (a, b, n) in places})
            )
    return found


@functools.lru_cache(maxsize=None)
def _cuts_at_padded_offsets(sharded_state: Function) -> bool:
    """With one value of padding before it, a parameter at offset 2 is the second value."""
    import torch

    from megatron.core.dist_checkpointing import ShardedTensor

    values = torch.arange(3.0, device="cpu")
    parameter, bucket = values[:1], SimpleNamespace(grad_data=values[:2], numel_unpadded=1)
    buffer = SimpleNamespace(buckets=[bucket] * 2, param_index_map={parameter: (2, 3, 1)})
    optimizer = SimpleNamespace(buffers=[buffer], gbuf_ranges=[{"type": None}])
    setattr(optimizer, GATHER, lambda **unused: {0: {"type": {"param": values}}})
    model = {"weight": ShardedTensor.from_rank_offsets("weight", parameter)}
    return bool(sharded_state(optimizer, model, False, {})[0]["param"].data == 2)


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
    targets=[
        Target(
            wrap,
            f"{SHARDED_OPTIMIZER}.sharded_param_state_fully_reshardable"
            "(self, model_sharded_state_dict, is_loading)",
            innermost=True,
        )
    ],
    report=f"{MEGATRON_LM}/pull/5077",
    upstream_commit="32a03b77c560f5f90115d49b59e4f1809a34726f",
)
