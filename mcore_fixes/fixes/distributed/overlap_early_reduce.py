"""With `overlap_grad_reduce`, a step that is longer than the first is reduced too early.

DDP learns from the first step how many gradients each weight gets outside `no_sync`, and reduces at
that count ever after. We give a schedule that has no `no_sync_func` the model's own, which makes
the count the same in every step. Where gradients still come late, we stop the job.
"""

from __future__ import annotations

from typing import Any

from ...engine import settings
from ...engine.gate import never_raises, should_fix, should_fix_uncounted
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import replacing_attribute
from .._upstream import SCHEDULES

ID = "overlap-early-reduce"
BUCKETS = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"
# The bucket group's attribute: its counts of this step, and their sum when the reduction began.
AT_THE_START = "_mcore_fixes_counts_at_the_start"
OVERLAPS = "self.ddp_config.overlap_grad_reduce"
MESSAGE = (
    "Gradients came after their bucket's reduction had begun, so they were not reduced. This step "
    "has more backward passes outside no_sync than the first had. Run all but a step's last "
    "backward pass under model.no_sync(), or turn overlap_grad_reduce off."
)


def wrap_schedule(original: Function) -> Function:
    def forward_backward(*args: Any, **kwargs: Any) -> Any:
        chunks = None if kwargs.get("forward_only") else _find_chunks_to_hold(kwargs.get("model"))
        if not (chunks and should_fix_uncounted(ID)):
            return original(*args, **kwargs)
        no_sync = [chunk.no_sync for chunk in chunks] if chunks[1:] else chunks[0].no_sync
        with replacing_attribute(chunks[0].config, "no_sync_func", no_sync):
            return original(*args, **kwargs)

    return forward_backward


@never_raises(ID)
def _find_chunks_to_hold(model: Any) -> list[Any]:
    """Not under the trainer's own `no_sync`, which the end of ours would end."""
    chunks = model if isinstance(model, list) else [model]
    if not all(hasattr(chunk, "expert_parallel_bucket_groups") for chunk in chunks):
        return []
    if not chunks[0].ddp_config.overlap_grad_reduce or chunks[0].config.no_sync_func is not None:
        return []
    groups = [g for c in chunks for g in (*c.bucket_groups, *c.expert_parallel_bucket_groups)]
    return chunks if all(group.is_last_microbatch for group in groups) else []


def wrap_start(original: Function) -> Function:
    def start_grad_sync(self: Any, *args: Any, **kwargs: Any) -> Any:
        _note_counts(self)
        return original(self, *args, **kwargs)

    return start_grad_sync


@never_raises(ID)
def _note_counts(group: Any) -> None:
    if group.grad_reduce_handle is None:  # otherwise the call starts nothing
        counts = group.per_param_grad_ready_counts
        vars(group)[AT_THE_START] = counts, sum(counts.values())


def wrap_finish(original: Function) -> Function:
    def finish_grad_sync(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if _has_late_gradients(self) and should_fix(ID, f"{MESSAGE} The fix stops the job."):
            raise RuntimeError(
                f"mcore-fixes: {MESSAGE} To go on all the same, add {ID} to {settings.DISABLE}."
            )
        return result

    return finish_grad_sync


@never_raises(ID)
def _has_late_gradients(group: Any) -> bool:
    counts, total = vars(group).get(AT_THE_START, (None, 0))
    if counts is not group.per_param_grad_ready_counts or sum(counts.values()) == total:
        return False
    if group.ddp_config.use_distributed_optimizer:
        ranks = group.intra_distributed_optimizer_instance_size
        ranks *= group.ddp_config.num_distributed_optimizer_instances
    else:
        ranks = group.data_parallel_group.size()
    # On one rank a reduction changes nothing, unless it scales.
    return ranks > 1 or any(bucket.gradient_scaling_factor != 1 for bucket in group.buckets)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With dynamic batches, overlapped reduction leaves the last microbatches unreduced",
    example="A step of 2 microbatches is followed by one of 3, with gradients 1 and 3 on the two "
    "ranks. The first rank gets 5. It should get 6.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16")},
    triggers=[
        When(
            "overlap_grad_reduce and not use_megatron_fsdp",
            only_if="steps differ in length, and the trainer sets no no_sync_func or calls the "
            "schedule several times in a step",
        )
    ],
    needs_own_code=True,
    check_finds=("replicas", "gradient"),
    targets=[
        Target(wrap_schedule, f"{SCHEDULES}:forward_backward_no_pipelining()"),
        Target(wrap_schedule, f"{SCHEDULES}:forward_backward_pipelining_with_interleaving()"),
        Target(wrap_schedule, f"{SCHEDULES}:forward_backward_pipelining_without_interleaving()"),
        Target(wrap_start, f"{BUCKETS}.start_grad_sync(self)", only_if=OVERLAPS),
        Target(wrap_finish, f"{BUCKETS}.finish_grad_sync(self)", only_if=OVERLAPS),
    ],
    report="https://github.com/NovaSky-AI/SkyRL/issues/2146",
    observable=False,
)
