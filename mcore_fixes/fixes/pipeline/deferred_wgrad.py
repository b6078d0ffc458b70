"""With defer_embedding_wgrad_compute the output layer's gradient is doubled, lost or misplaced.

The schedule adds that gradient at the very end of a step. An overlapped reduction of its bucket
has begun by then, so we hold that one bucket back until the gradient is in. With multi-token
prediction it is also computed from mismatched tensors, for the wrong weight: there we do not defer.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from ...engine.gate import is_on, never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM, SCHEDULES

if TYPE_CHECKING:
    from megatron.core import ModelParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

ID = "deferred-wgrad"
WRONG_WEIGHT = (
    "With MTP, defer_embedding_wgrad_compute adds the gradient to the wrong weight. The fix turns "
    "deferral off."
)
REDUCED_TOO_EARLY = (
    "Megatron would reduce the output layer's bucket before its deferred gradient is in. The fix "
    "holds that bucket back until then."
)
BUFFERS = "megatron.core.distributed.param_and_grad_buffer"
HELD_SYNCS = "_mcore_fixes_held_syncs"  # the bucket's attribute: the calls that wait
CHANGES = "_mcore_fixes_deferral_changes"  # the model's attribute, during a step


@dataclass
class Changes:
    """What we have changed for one step, and have to undo once the deferred gradient is in."""

    configs_turned_off: list[ModelParallelConfig] = field(default_factory=list)
    held_bucket: object = None


def wrap_start_of_step(original: Function) -> Function:
    def clear_embedding_activation_buffer(
        config: TransformerConfig, model: object, *args: Any, **kwargs: Any
    ) -> Any:
        gpt_model = original(config, model, *args, **kwargs)
        if gpt_model is None:  # as on all stages but the last, and without deferral
            return None
        configs = _find_configs_if_mtp(config, gpt_model)
        if configs:
            if should_fix(ID, WRONG_WEIGHT):
                _set_deferral(configs, False)
                setattr(gpt_model, CHANGES, Changes(configs_turned_off=configs))
            return gpt_model
        bucket = _find_overlapped_bucket(model, gpt_model)
        if bucket is not None:
            setattr(bucket, HELD_SYNCS, [])
            setattr(gpt_model, CHANGES, Changes(held_bucket=bucket))
        return gpt_model

    return clear_embedding_activation_buffer


def wrap_reduction(original: Function) -> Function:
    def start_grad_sync(self: object, *args: Any, **kwargs: Any) -> Any:
        held_syncs = getattr(self, "__dict__", {}).get(HELD_SYNCS)
        if held_syncs is None or not _should_hold_back():
            return original(self, *args, **kwargs)
        held_syncs.append(partial(original, self, *args, **kwargs))
        return None

    return start_grad_sync


def wrap_end_of_step(original: Function) -> Function:
    def finish_embedding_wgrad_compute(
        config: TransformerConfig, embedding_module: GPTModel | None, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(config, embedding_module, *args, **kwargs)
        changes = getattr(embedding_module, "__dict__", {}).pop(CHANGES, Changes())
        _set_deferral(changes.configs_turned_off, True)
        if changes.held_bucket is not None:
            for start_grad_sync in vars(changes.held_bucket).pop(HELD_SYNCS):
                start_grad_sync()
        return result

    return finish_embedding_wgrad_compute


@never_raises(ID)
def _find_configs_if_mtp(
    config: TransformerConfig, gpt_model: GPTModel
) -> list[ModelParallelConfig]:
    if not getattr(config, "mtp_num_layers", None):
        return []
    return [config, gpt_model.output_layer.config]


def _set_deferral(configs: list[ModelParallelConfig], value: bool) -> None:
    for config in configs:
        config.defer_embedding_wgrad_compute = value


@never_raises(ID)
def _find_overlapped_bucket(model: Any, gpt_model: GPTModel) -> object:
    ddp = model[-1] if isinstance(model, list) else model
    if not getattr(getattr(ddp, "ddp_config", None), "overlap_grad_reduce", False):
        return None
    weight = gpt_model.output_layer.weight
    if not weight.requires_grad:
        return None
    if hasattr(ddp, "param_to_buffer"):  # 0.8
        return ddp.param_to_buffer[weight].param_to_bucket[weight]
    return ddp.param_to_bucket_group[weight]


def _should_hold_back() -> bool:
    # A lone replica can lose the race too, but only if its backend copies the bucket, so no hit.
    return is_on(ID) if _is_lone_replica() else should_fix(ID, REDUCED_TOO_EARLY)


@never_raises(ID)
def _is_lone_replica() -> bool:
    from megatron.core import parallel_state

    return bool(parallel_state.get_data_parallel_world_size(with_context_parallel=True) == 1)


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
    check_finds=("gradient", "replicas"),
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
