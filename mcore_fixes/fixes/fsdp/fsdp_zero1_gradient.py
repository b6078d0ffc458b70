"""Under the "optim" strategy, Megatron-FSDP counts gradients twice, through two bugs.

Each rank accumulates in a whole buffer, and a reduction leaves its result in the rank's own part.
0.16 adds that result to the rank's own gradient, so there we have it copied. And a further backward
pass accumulates on top of what has been reduced, so before that we turn the buffer back into this
rank's share of the sum.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ... import projects
from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, NotNeeded, Releases, When
from .._calls import replacing_attribute
from ._packages import REDUCE_BUCKETS, in_both_packages

if TYPE_CHECKING:
    from torch import Tensor

ID = "fsdp-zero1-gradient"
ADDS_THE_RESULT = {
    "megatron-core": Releases("0.16", fixed_in="0.17"),
    "megatron-fsdp": Releases("0.3", fixed_in="0.4"),
}
# An attribute of the model's buffers. Our patch uses the same, so only one of the two acts on it.
IS_REDUCED = "grads_are_reduced"
ADDED = (
    "Under the optim strategy, Megatron-FSDP would add the reduced gradient to this rank's own. "
    "The fix has it take the place of that."
)
REDUCED_AGAIN = (
    "Under the optim strategy, Megatron-FSDP would reduce the gradients of earlier microbatches "
    "again. The fix counts each once. Syncing only after the last microbatch is faster."
)


def wrap_reduce(original: Function) -> Function:
    installed = [project for project in ADDS_THE_RESULT if projects.folder(project)]
    if not any(ADDS_THE_RESULT[project].include_installed(project) for project in installed):
        raise NotNeeded("This release copies the reduced gradient.")

    def reduce_buckets(self: Any, bucket_group: list[int], *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for buffer in _find_whole_buffers(self, bucket_group) or ():
                shard = buffer.get_shard_from_local_buffer().as_subclass(_overwritten_shard())
                name = "get_shard_from_local_buffer"
                stack.enter_context(replacing_attribute(buffer, name, lambda shard=shard: shard))
            return original(self, bucket_group, *args, **kwargs)

    return reduce_buckets


@never_raises(ID)
def _find_whole_buffers(pipeline: Any, bucket_group: list[int]) -> list[Any]:
    if pipeline.buffer.ddp_config.data_parallel_sharding_strategy != "optim":
        return []
    return [pipeline.get_fsdp_buffer(bucket) for bucket in bucket_group]


@functools.lru_cache(maxsize=None)
def _overwritten_shard() -> type:
    import torch

    class OverwrittenShard(torch.Tensor):
        def __iadd__(self, reduced: Tensor) -> Tensor:  # type: ignore[misc, override]
            return self.copy_(reduced) if should_fix(ID, ADDED) else self.add_(reduced)

    return OverwrittenShard


def wrap_finish_sync(original: Function) -> Function:
    def finish_grad_sync(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _note_reduction(self)
        return result

    return finish_grad_sync


@never_raises(ID)
def _note_reduction(model: Any) -> None:
    vars(model.param_and_grad_buffer)[IS_REDUCED] = True


def wrap_zero_grad(original: Function) -> Function:
    def zero_grad(self: object, *args: Any, **kwargs: Any) -> Any:
        getattr(self, "__dict__", {}).pop(IS_REDUCED, None)
        return original(self, *args, **kwargs)

    return zero_grad


def wrap_forward(original: Function) -> Function:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(self, *args, **kwargs)
        _watch_backward(self, output)
        return output

    return forward


@never_raises(ID)
def _watch_backward(model: Any, output: object) -> None:
    import torch
    from torch.utils._pytree import tree_leaves

    buffers = model.param_and_grad_buffer
    if (model.model_auto_sync or vars(buffers).get(IS_REDUCED)) and _list_optim_buffers(buffers):
        tensors = [each for each in tree_leaves(output) if getattr(each, "requires_grad", False)]
        undo = functools.partial(_undo_reduction, buffers)
        torch.autograd.graph.register_multi_grad_hook(tensors, undo, mode="any")


def _list_optim_buffers(buffers: Any) -> list[Any]:
    """From 0.21 the experts can have a strategy of their own."""
    usual = buffers.ddp_config.data_parallel_sharding_strategy
    return [
        group.main_grad_buffer
        for group in buffers.parameter_groups
        if group.main_grad_buffer and getattr(group, "sharding_strategy", usual) == "optim"
    ]


def _undo_reduction(buffers: Any, gradient: Tensor) -> None:
    """Leaves in each buffer what the next reduction turns into the last one's result."""
    if not vars(buffers).pop(IS_REDUCED, False):
        return
    for buffer in _list_optim_buffers(buffers):
        weight = _find_weight_in_the_sum(buffers, buffer)
        if (weight != 1 or buffer.data_parallel_group.size() > 1) and should_fix(ID, REDUCED_AGAIN):
            share = buffer.get_shard_from_local_buffer() / weight
            buffer.data.zero_()
            buffer.get_shard_from_local_buffer().copy_(share)


def _find_weight_in_the_sum(buffers: Any, buffer: Any) -> float:
    """Of a rank's own part, together with those of its replicas under hybrid sharding."""
    if buffers.ddp_config.average_in_collective and buffer.gradient_scaling_factor is not None:
        return float(1 / buffer.data_parallel_group.size())
    index = buffers.dist_index
    replicas = index.get_outer_fsdp_group().size() if index.use_hybrid_fsdp else 1
    return float((buffer.gradient_scaling_factor or 1) * replicas)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Under the optim strategy, Megatron-FSDP counts some gradients twice",
    example="At DP=2 the ranks have gradients 1 and 3 in each of two microbatches, and sync after "
    "each. The first rank gets 4.5, or on 0.16 more. It should get 4.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16"), "megatron-fsdp": Releases("0.3")},
    requires="use_megatron_fsdp and data_parallel_sharding_strategy == 'optim'",
    triggers=[
        When("overlap_grad_reduce", releases=ADDS_THE_RESULT["megatron-core"]),
        When(only_if="the trainer syncs after each microbatch, as fully_shard does by default"),
    ],
    check_finds=("gradient",),
    targets=[
        *in_both_packages(wrap_reduce, REDUCE_BUCKETS),
        *in_both_packages(wrap_finish_sync, "megatron_fsdp:MegatronFSDP.finish_grad_sync(self)"),
        *in_both_packages(wrap_forward, "megatron_fsdp:MegatronFSDP.forward(self)"),
        *in_both_packages(
            wrap_zero_grad, "param_and_grad_buffer:ParamAndGradBuffer.zero_grad(self)"
        ),
    ],
)
