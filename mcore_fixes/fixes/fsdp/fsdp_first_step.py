"""With `fully_shard`, Adam's first updates are too small, and weights decay once before training.

`fully_shard_optimizer` takes a step on zero gradients, to make the optimizer's state. We have that
step taken with `lr` and `weight_decay` at 0, and then set the step counts back to 0. An optimizer
that has a state already does not take the step.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import is_on, should_fix
from ...fix import Damage, Fix, Function, Releases, When
from .._optimizers import at_zero
from .._upstream import MEGATRON_LM
from ._packages import in_both_packages

if TYPE_CHECKING:
    from torch.optim import Optimizer

ID = "fsdp-first-step"
MESSAGE = (
    "fully_shard takes a dummy optimizer step, which counts as the first and applies weight decay. "
    "The fix keeps that step from changing the weights and the step count."
)


class DummyStep:
    """Stands in for `optimizer.step` while `fully_shard_optimizer` runs."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.real_step = optimizer.step
        self.had_state = bool(optimizer.state)
        self.was_taken = False
        self.had_weight_decay = False

    def __call__(self) -> None:
        groups = self.optimizer.param_groups
        self.was_taken = True
        self.had_weight_decay = any(group.get("weight_decay") for group in groups)
        if not is_on(ID):
            self.real_step()
        elif not self.had_state:
            with at_zero(groups, "lr", "weight_decay"):
                self.real_step()

    def met_the_bug(self) -> bool:
        """Code that is fixed has cleared the weight decay before the step, and the counts after."""
        is_counted = any(counter["step"] for counter in _find_step_counters(self.optimizer))
        return self.was_taken and (self.had_state or self.had_weight_decay or is_counted)


def wrap(original: Function) -> Function:
    def fully_shard_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        import torch

        if not isinstance(optimizer, torch.optim.Optimizer):
            return original(optimizer, *args, **kwargs)
        attributes = vars(optimizer)
        before = {"step": attributes["step"]} if "step" in attributes else {}
        dummy_step = attributes["step"] = DummyStep(optimizer)
        try:
            result = original(optimizer, *args, **kwargs)
        finally:
            if attributes.get("step") is dummy_step:  # unless it raised, it has put its own there
                del attributes["step"]
                attributes.update(before)
        if dummy_step.met_the_bug() and should_fix(ID, MESSAGE) and not dummy_step.had_state:
            for counter in _find_step_counters(optimizer):
                counter["step"] *= 0
        return result

    return fully_shard_optimizer


def _find_step_counters(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Transformer Engine counts steps by group, and torch by parameter."""
    return [each for each in (*optimizer.param_groups, *optimizer.state.values()) if "step" in each]


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="With fully_shard, a dummy step makes Adam's first updates too small",
    example="Adam's first update at rate 1 is 0.744. It should be 1.",
    checkpoints="Existing checkpoints still load, and keep a step count that is one too high.",
    affected={"megatron-core": Releases("0.17", fixed_in="0.20"), "megatron-fsdp": Releases("0.4")},
    triggers=[
        When(
            "use_megatron_fsdp", only_if="the trainer calls fully_shard, which Megatron-LM does not"
        )
    ],
    targets=in_both_packages(wrap, "fully_shard:fully_shard_optimizer(optimizer)", innermost=True),
    report=f"{MEGATRON_LM}/pull/5976",
    upstream_commit="ce8a8a736ffae0a0d254d03042eec57cd1b4fc3c",
    needs_own_code=True,
)
