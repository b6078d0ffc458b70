"""Without overlap_grad_reduce, Megatron-FSDP reduces unsharded gradients never, or twice.

Two places can reduce them: the last backward pass, if the trainer has used no_sync, and then
start_grad_sync. In some releases the second skips every buffer, and in others it does not ask
whether the first has run. We watch both, and see to it that just one of them reduces.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from ...engine.gate import never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, When
from .._calls import replacing_attribute
from ._packages import REDUCE_BUCKETS, in_both_packages

ID = "fsdp-sync-reduce"
WENT_THROUGH_PIPELINE = "_mcore_fixes_went_through_pipeline"  # on the buffers, until the sync ends
NEVER = (
    "Without overlap_grad_reduce, Megatron-FSDP would leave each rank with its own gradient. "
    "The fix reduces the gradients over the data-parallel ranks."
)
TWICE = (
    "Without overlap_grad_reduce, Megatron-FSDP would reduce gradients that the backward pass has "
    "reduced already. The fix skips the second reduction."
)


class SecondReduction(Exception):
    """Ends upstream's reduction before it has changed a buffer."""


def wrap_reduce(original: Function) -> Function:
    def reduce_buckets(self: Any, *args: Any, **kwargs: Any) -> Any:
        _note_reduction(self)
        return original(self, *args, **kwargs)

    return reduce_buckets


@never_raises(ID)
def _note_reduction(pipeline: Any) -> None:
    vars(pipeline.buffer)[WENT_THROUGH_PIPELINE] = True


def wrap_finish_sync(original: Function) -> Function:
    def finish_grad_sync(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _forget_reduction(self)
        return result

    return finish_grad_sync


@never_raises(ID)
def _forget_reduction(model: Any) -> None:
    vars(model.param_and_grad_buffer).pop(WENT_THROUGH_PIPELINE, None)


def wrap_start_sync(original: Function) -> Function:
    def start_grad_sync(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _has_gradients_to_sync(self):
            return original(self, *args, **kwargs)
        buffers = self.param_and_grad_buffer
        module = sys.modules[type(buffers).__module__]
        prepare = module.gradient_reduce_preprocessing  # which starts each buffer's reduction
        was_reduced = is_reduced = WENT_THROUGH_PIPELINE in vars(buffers)

        def watch(*arguments: Any, **keywords: Any) -> Any:
            nonlocal is_reduced
            if was_reduced and not _is_plain_mean(buffers) and should_fix(ID, TWICE):
                raise SecondReduction
            is_reduced = True
            return prepare(*arguments, **keywords)

        watching = replacing_attribute(module, "gradient_reduce_preprocessing", watch)
        with watching, suppress(SecondReduction):
            original(self, *args, **kwargs)
        if not is_reduced and should_fix(ID, NEVER):
            weights = [weight for group in buffers.parameter_groups for weight in group.params]
            self.grad_reduce_pipeline.reduce_gradients(weights)
            self.grad_reduce_pipeline.reset()
        return None

    return start_grad_sync


@never_raises(ID)
def _has_gradients_to_sync(model: Any) -> bool:
    """A reduction changes nothing in a group of one rank that does not scale."""
    if model.ddp_config.overlap_grad_reduce or not model.microbatch_count:
        return False
    return any(
        buffer.data_parallel_group.size() > 1 or buffer.gradient_scaling_factor not in (None, 1)
        for buffer in _list_gradient_buffers(model.param_and_grad_buffer)
    )


def _list_gradient_buffers(buffers: Any) -> list[Any]:
    return [group.main_grad_buffer for group in buffers.parameter_groups if group.main_grad_buffer]


def _is_plain_mean(buffers: Any) -> bool:
    """Whether every rank gets the whole mean, which a second mean leaves as it is."""
    config = buffers.ddp_config
    return config.data_parallel_sharding_strategy == "no_shard" and all(
        buffer.gradient_scaling_factor == 1 / buffer.data_parallel_group.size()
        or (config.average_in_collective and buffer.gradient_scaling_factor is not None)
        for buffer in _list_gradient_buffers(buffers)
    )


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Without overlap, Megatron-FSDP reduces unsharded gradients never, or twice",
    example="At DP=2 the ranks have gradients 1 and 3. The first rank gets 1 if the trainer never "
    "uses no_sync, or else 1.75. It should get 2 both times.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={
        "megatron-core": Releases("0.14", fixed_in="0.20"),
        "megatron-fsdp": Releases("0.1"),
    },
    requires="use_megatron_fsdp and not overlap_grad_reduce "
    "and data_parallel_size * context_parallel_size > 1",
    triggers=[
        When("data_parallel_sharding_strategy == 'optim'", releases=Releases("0.14", "0.16")),
        When("data_parallel_sharding_strategy == 'no_shard'", releases=Releases("0.14", "0.18")),
        When(
            "data_parallel_sharding_strategy == 'optim' "
            "or data_parallel_sharding_strategy == 'no_shard'",
            only_if="the trainer uses no_sync or fully_shard, which Megatron-LM then does not",
        ),
    ],
    check_finds=("gradient",),
    targets=[
        *in_both_packages(wrap_reduce, REDUCE_BUCKETS),
        *in_both_packages(wrap_start_sync, "megatron_fsdp:MegatronFSDP.start_grad_sync(self)"),
        *in_both_packages(wrap_finish_sync, "megatron_fsdp:MegatronFSDP.finish_grad_sync(self)"),
    ],
)
