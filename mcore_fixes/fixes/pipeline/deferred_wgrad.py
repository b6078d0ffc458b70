"""With defer_embedding_wgrad_compute the output layer's gradient is doubled, lost or misplaced.

The schedule adds that gradient at the very end of a step. An overlapped reduction of its bucket
has begun by then, so we hold that one bucket back until the gradient is in. With multi-token
prediction it is also computed from mismatched tensors, for the wrong weight: there we do not defer.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM, SCHEDULES

ID = "deferred-wgrad"
BUFFERS = "megatron.core.distributed.param_and_grad_buffer"
HELD = "_mcore_fixes_held"  # on a bucket: the calls that wait
AFTERWARDS = "_mcore_fixes_afterwards"  # on the model: what to do once the gradient is in


def wrap_start_of_step(original: Function) -> Function:
    def clear_buffer(config: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        module = original(config, model, *args, **kwargs)  # None but on the last stage
        configs = _deferring_with_mtp(config, module) or []
        if configs and acts(
            ID, "MTP's deferred gradient goes to the wrong weight; not deferred it"
        ):
            _set_deferring(configs, False)
            setattr(module, AFTERWARDS, partial(_set_deferring, configs, True))
        bucket = None if configs else _overlapped_bucket(model, module)
        if bucket is not None:
            setattr(bucket, HELD, [])
            setattr(module, AFTERWARDS, partial(_release, bucket))
        return module

    return clear_buffer


@inspection(ID)
def _deferring_with_mtp(config: Any, module: Any) -> list[Any]:
    has_mtp = module is not None and getattr(config, "mtp_num_layers", None)
    return [config, module.output_layer.config] if has_mtp else []


def _set_deferring(configs: list[Any], value: bool) -> None:
    for config in configs:
        config.defer_embedding_wgrad_compute = value


@inspection(ID)
def _overlapped_bucket(model: Any, module: Any) -> Any:
    last = model[-1] if isinstance(model, list) and module is not None else model
    if module is None or not getattr(getattr(last, "ddp_config", None), "overlap_grad_reduce", 0):
        return None
    weight = module.output_layer.weight
    if not weight.requires_grad:
        return None
    if hasattr(last, "param_to_buffer"):  # 0.8
        return last.param_to_buffer[weight].param_to_bucket[weight]
    return last.param_to_bucket_group[weight]


def wrap_reduction(original: Function) -> Function:
    def start_grad_sync(self: Any, *args: Any, **kwargs: Any) -> Any:
        waiting = getattr(self, "__dict__", {}).get(HELD)
        if waiting is not None and acts(ID, _what_was_met()):
            return waiting.append(partial(original, self, *args, **kwargs))
        return original(self, *args, **kwargs)

    return start_grad_sync


@inspection(ID)
def _what_was_met() -> str | None:
    """A lone replica can lose the race too, but only if its backend copies the bucket."""
    from megatron.core import parallel_state

    is_alone = parallel_state.get_data_parallel_world_size(with_context_parallel=True) == 1
    met = "a bucket was to be reduced before its deferred gradient was in; held it back"
    return None if is_alone else met


def _release(bucket: Any) -> None:
    for start in vars(bucket).pop(HELD):
        start()


def wrap_end_of_step(original: Function) -> Function:
    def finish(config: Any, embedding_module: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(config, embedding_module, *args, **kwargs)
        getattr(embedding_module, "__dict__", {}).pop(AFTERWARDS, tuple)()
        return result

    return finish


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The output layer's gradient is wrong with defer_embedding_wgrad_compute",
    example="At DP=2 with overlapped reduction, replicas with gradients 2 and 6 do not "
    "end up with their mean in the second step. Both should have 4.",
    checkpoints="Existing checkpoints still load, but their output layer was trained with "
    "wrong gradients. Without the distributed optimizer its replicas may have drifted apart.",
    affected={"megatron-core": Releases("0.8")},
    requires="defer_embedding_wgrad_compute",
    triggers=[
        When("mtp_num_layers"),
        When("overlap_grad_reduce and (data_parallel_size > 1 or context_parallel_size > 1)"),
    ],
    targets=[
        Target(wrap_start_of_step, f"{SCHEDULES}:clear_embedding_activation_buffer(config, model)"),
        Target(
            wrap_end_of_step,
            f"{SCHEDULES}:finish_embedding_wgrad_compute(config, embedding_module)",
        ),
        Target(
            wrap_reduction,
            f"{BUFFERS}:_ParamAndGradBucketGroup.start_grad_sync(self)",
            f"{BUFFERS}:Bucket.start_grad_sync(self)",
        ),
    ],
    report=f"{MEGATRON_LM}/issues/1012",
)
