"""With the optimizer offloaded, loaded weights are overwritten by those that it was built with.

The offloaded optimizer steps private copies of the weights, and writes them back over the model.
`reload_model_params` and the loaders that do not load in place leave some copies as they were.
We compare them with what was loaded, and refresh them if they differ.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ...engine.gate import is_on, never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, replacing_attribute
from .._optimizers import at_zero
from .._upstream import DISTRIBUTED_OPTIMIZER, MEGATRON_LM, OFFLOADED_OPTIMIZER, OPTIMIZER

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

ID = "offload-stale-weights"
MESSAGE = (
    "The offloaded optimizer's copies of the weights are older than the loaded weights, and its "
    "next step would write them over the model. The fix refreshes the copies."
)


class Copy(NamedTuple):
    stepped: Tensor
    source: Tensor  # what it should hold, perhaps in fewer bits

    def is_stale(self) -> bool:
        if self.stepped is self.source:
            return False
        stepped, source = self.stepped.detach(), self.source.detach()
        return not stepped.to(source.dtype).equal(source.to(stepped.device))


def wrap_reload(original: Function) -> Function:
    def _copy_model_params_to_main_params(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        has_state_dict = Arguments(["state_dict"], args, kwargs).get("state_dict") is not None
        if _is_behind_the_model(self, has_state_dict) and should_fix(ID, MESSAGE):
            if _has_main_shards(self):
                # Megatron skips the main shards if it sees an offloaded optimizer.
                with replacing_attribute(self, "optimizer", None):
                    original(self, *args, **kwargs)
            _refresh(self.optimizer, _list_copies(self.optimizer))
        return result

    return _copy_model_params_to_main_params


def wrap_fp32_reload(original: Function) -> Function:
    def reload_model_params(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        stale = _find_copies_behind_the_weights(self)
        if stale and should_fix(ID, MESSAGE):
            _refresh(self.optimizer, stale)
        return result

    return reload_model_params


def wrap_dummy_step(original: Function) -> Function:
    """It only has to allocate Adam's state, and may run after the model's weights were loaded."""

    def dummy_step(self: HybridDeviceOptimizer, *args: Any, **kwargs: Any) -> Any:
        stale = _find_stale_copies(self)
        if stale and should_fix(ID, MESSAGE):
            _refresh(self, stale)
        if stale is None or not is_on(ID):
            return original(self, *args, **kwargs)
        with at_zero(self.param_groups, "lr"):
            return original(self, *args, **kwargs)

    return dummy_step


def wrap_loader(original: Function) -> Function:
    def load_parameter_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        stale = _find_copies_behind_the_state(self)
        if stale and should_fix(ID, MESSAGE):
            _refresh(self.optimizer, stale)
            self.optimizer._move_new_state_to_right_device()
        return result

    return load_parameter_state


def _is_offloaded(optimizer: DistributedOptimizer) -> bool:
    return hasattr(getattr(optimizer, "optimizer", None), "param_to_inner_param")


def _has_main_shards(optimizer: DistributedOptimizer) -> bool:
    """The precision-aware optimizer has none, and hands the model's own shards on."""
    config = optimizer.config
    is_precision_aware = config.use_precision_aware_optimizer
    return not getattr(config, "use_precision_aware_optimizer_no_fp8_or_ds_fp8", is_precision_aware)


def _list_copies(offloaded: HybridDeviceOptimizer) -> list[Copy]:
    return [Copy(inner, outer) for outer, inner in offloaded.param_to_inner_param.items()]


@never_raises(ID)
def _find_stale_copies(offloaded: HybridDeviceOptimizer) -> list[Copy]:
    return [each for each in _list_copies(offloaded) if each.is_stale()]


@never_raises(ID)
def _find_copies_behind_the_weights(optimizer: Any) -> list[Copy] | None:
    return _find_stale_copies(optimizer.optimizer) if _is_offloaded(optimizer) else None


@never_raises(ID)
def _is_behind_the_model(optimizer: Any, has_state_dict: bool) -> bool:
    if not _is_offloaded(optimizer):
        return False
    if _has_main_shards(optimizer):
        groups = zip(optimizer.shard_fp32_from_float16_groups, optimizer.shard_float16_groups)
        for main, shard in (pair for group in groups for pair in zip(*group)):
            # A quantized weight has no shard to compare with.
            if has_state_dict or shard is None or Copy(main, shard).is_stale():
                return True
    return any(each.is_stale() for each in _list_copies(optimizer.optimizer))


@never_raises(ID)
def _find_copies_behind_the_state(optimizer: Any) -> list[Copy]:
    if not _is_offloaded(optimizer):
        return []
    copies = _list_copies(optimizer.optimizer)
    if not _has_main_shards(optimizer):
        state = optimizer.optimizer.state
        copies = [Copy(stepped, state[outer]["master_param"]) for stepped, outer in copies]
    return [each for each in copies if each.is_stale()]


def _refresh(offloaded: HybridDeviceOptimizer, copies: list[Copy]) -> None:
    for stepped, source in copies:
        stepped.data.copy_(source.data)
        # After a load this is another tensor, which checkpoints are written from.
        state = offloaded.state.get(offloaded.inner_param_to_orig_param[stepped], {})
        if "master_param" in state:
            state["master_param"].data.copy_(stepped.data)


FIX = Fix(
    id=ID,
    damage=Damage.LOST_STATE,
    symptom="With the optimizer offloaded, a fine-tuned or resumed model is back at its random "
    "start",
    example="A model is built with the weight 5 and given the pretrained weight 1. After one step "
    "on a zero gradient the weight is 5. It should be 1.",
    checkpoints="Existing checkpoints still load. Those that an affected run saved were trained "
    "from the random start, so go back to the checkpoint that it loaded.",
    affected={"megatron-core": Releases("0.12", fixed_in="0.21")},
    requires="optimizer_cpu_offload",
    triggers=[
        When("load and ckpt_format == 'torch' and not finetune and not no_load_optim"),
        When(
            "not use_precision_aware_optimizer",
            only_if="weights are loaded without optimizer state after the optimizer was built",
        ),
        When(
            releases=Releases(fixed_in="0.13"),
            only_if="weights are loaded without optimizer state after the optimizer was built",
        ),
        When(
            "not use_distributed_optimizer",
            only_if="weights are loaded without optimizer state after the optimizer was built",
        ),
        When(only_if="it resumes from a local checkpoint, or otherwise does not load in place"),
        When(releases=Releases("0.20"), only_if="the model has fp32 weights"),
    ],
    check_finds=("update",),
    targets=[
        Target(wrap_reload, f"{DISTRIBUTED_OPTIMIZER}._copy_model_params_to_main_params(self)"),
        Target(wrap_dummy_step, f"{OFFLOADED_OPTIMIZER}.dummy_step(self)"),
        Target(wrap_fp32_reload, f"{OPTIMIZER}:FP32Optimizer.reload_model_params(self)"),
        Target(
            wrap_loader,
            f"{DISTRIBUTED_OPTIMIZER}.load_parameter_state_from_dp_zero(self)",
            f"{DISTRIBUTED_OPTIMIZER}.load_parameter_state_from_dp_reshardable(self)",
            f"{DISTRIBUTED_OPTIMIZER}.load_parameter_state_from_fs_bucket_space(self)",
        ),
    ],
    report=f"{MEGATRON_LM}/issues/5071",
)
