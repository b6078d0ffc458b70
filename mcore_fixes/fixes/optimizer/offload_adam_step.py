"""After a resume with the optimizer offloaded, Adam's step count is wrong, through three bugs.

The `dp_reshardable` format overwrites the host's restored count with that of its loading template.
And the GPU's FusedAdam is set back to the restored count before every step. And if nothing is
stepped on the host, no count is saved.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ...engine.gate import is_on, never_raises, should_fix, warn_skipped
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from .._upstream import DISTRIBUTED_OPTIMIZER, MEGATRON_LM, OFFLOADED_OPTIMIZER

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

ID = "offload-adam-step"
OVERWRITES_THE_COUNT = Releases("0.16", fixed_in="0.21")
OVERWRITTEN = (
    "Loading would overwrite Adam's restored step count with that of the loading template. The fix "
    "keeps the restored count."
)
STUCK = (
    "The offloaded optimizer would set the GPU's Adam back to the checkpoint's step count before "
    "every step. The fix lets that count advance."
)
NOT_SAVED = (
    "At an offload fraction of 0, the checkpoint would hold no step count for Adam. The fix saves "
    "that of the GPU's optimizer."
)
NOT_IN_THE_FILE = (
    "The checkpoint holds no step count for Adam, because it was saved at an offload fraction of 0 "
    "without this fix. Bias correction starts anew. To prevent that, set 'step' in each of the "
    "optimizer's param_groups after loading."
)


def wrap_state_dict(original: Function) -> Function:
    def state_dict(self: DistributedOptimizer, *args: Any, **kwargs: Any) -> Any:
        state = original(self, *args, **kwargs)
        count = _find_count_left_out(self, state)
        if count and should_fix(ID, NOT_SAVED):
            for group in state["optimizer"]["param_groups"]:
                group["step"] = count
        return state

    return state_dict


@never_raises(ID)
def _find_count_left_out(optimizer: DistributedOptimizer, state: dict[str, Any]) -> int | None:
    on_gpu = getattr(getattr(optimizer, "optimizer", None), "gpu_optimizer", None)
    if on_gpu is None or any("step" in group for group in state["optimizer"]["param_groups"]):
        return None
    return max(int(group.get("step", 0)) for group in on_gpu.param_groups)


def wrap_loading(original: Function) -> Function:
    def _set_main_param_and_optimizer_states(
        self: DistributedOptimizer, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = Arguments(("model_param", "tensors"), args, kwargs)
        tensors = arguments.get("tensors")
        restored = _find_count_at_risk(self, arguments.get("model_param"), tensors)
        if restored is not None and should_fix(ID, OVERWRITTEN):
            arguments["tensors"] = {**tensors, "step": restored}
        return arguments.pass_to(partial(original, self))

    return _set_main_param_and_optimizer_states


@never_raises(ID)
def _find_count_at_risk(
    optimizer: DistributedOptimizer, model_param: Tensor, tensors: dict[str, Tensor]
) -> Tensor | None:
    offloaded = optimizer.optimizer
    if hasattr(offloaded, "gpu_optimizer") and not any("step" in g for g in offloaded.param_groups):
        warn_skipped(ID, NOT_IN_THE_FILE)
    if "step" not in tensors:
        return None
    group_index, position = optimizer.model_param_group_index_map[model_param]
    group = optimizer.optimizer.param_groups[group_index]
    restored: Tensor | None = optimizer.optimizer.state[group["params"][position]].get("step")
    # A count that does not come from the checkpoint's groups is a trainer's own business.
    if restored is None or float(restored) != group.get("step"):
        return None
    return restored if float(restored) != float(tensors["step"]) else None


def wrap_after_step(original: Function) -> Function:
    """All groups advance, since a chain of optimizers insists on one count."""

    def _sync_sub_optimizers_state_to_hdo(
        self: HybridDeviceOptimizer, *args: Any, **kwargs: Any
    ) -> Any:
        before = _list_counts(self) or []
        result = original(self, *args, **kwargs)
        stuck = [group for group, count in before if _is_still(group, count)]
        if stuck and (should_fix(ID, STUCK) if _gpu_has_counted(self) else is_on(ID)):
            for group in stuck:
                group["step"] += 1
        return result

    return _sync_sub_optimizers_state_to_hdo


@never_raises(ID)
def _list_counts(offloaded: HybridDeviceOptimizer) -> list[tuple[dict[str, Any], object]]:
    return [(group, group["step"]) for group in offloaded.param_groups if "step" in group]


def _is_still(group: dict[str, Any], count: object) -> bool:
    return isinstance(count, (int, float)) and group.get("step") == count


@never_raises(ID)
def _gpu_has_counted(offloaded: HybridDeviceOptimizer) -> bool:
    """FusedAdam counts in its groups, and torch's Adam does not."""
    groups = offloaded.gpu_optimizer.param_groups if offloaded.gpu_optimizer else []
    counts = {group.get("step") for group in offloaded.param_groups}
    return any(group.get("step") not in counts for group in groups)


FIX = Fix(
    id=ID,
    damage=Damage.LOST_STATE,
    symptom="With the optimizer offloaded, Adam's step count is wrong after a resume",
    example="Resumed at step 100, the count after two more steps is 5 on the host and 101 on the "
    "GPU. Both should be 102.",
    checkpoints="Existing checkpoints still load. One that was saved after an affected resume "
    "holds too low a step count, which makes the following updates too small.",
    affected={"megatron-core": Releases("0.12", fixed_in="0.21")},
    requires="load and not finetune and not no_load_optim",
    triggers=[
        When(
            "optimizer_cpu_offload and ckpt_format == 'torch_dist' and "
            "not dist_ckpt_optim_fully_reshardable",
            releases=OVERWRITES_THE_COUNT,
        ),
        When("optimizer_cpu_offload and optimizer_offload_fraction != 1"),
        When(
            "use_distributed_optimizer and transformer_impl == 'local'",
            releases=OVERWRITES_THE_COUNT,
            only_if="the image has neither Transformer Engine nor apex",
        ),
    ],
    check_finds=("update",),
    targets=[
        Target(wrap_state_dict, f"{DISTRIBUTED_OPTIMIZER}.state_dict(self)"),
        Target(
            wrap_loading,
            f"{DISTRIBUTED_OPTIMIZER}._set_main_param_and_optimizer_states(self, model_param, "
            "tensors)",
        ),
        Target(wrap_after_step, f"{OFFLOADED_OPTIMIZER}._sync_sub_optimizers_state_to_hdo(self)"),
    ],
    report=f"{MEGATRON_LM}/issues/7449",
)
