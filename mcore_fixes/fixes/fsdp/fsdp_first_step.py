"""With `fully_shard`, Adam's first updates are too small, and weights decay once before training.

`fully_shard_optimizer` takes a step on zero gradients, to make the optimizer's state. We have that
step taken at rate 0 and without weight decay, and then set the step counts back to 0. An optimizer
that has a state already does not take it.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM
from ._packages import PACKAGES

ID = "fsdp-first-step"


def wrap(original: Function) -> Function:
    def fully_shard_optimizer(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        if not isinstance(optimizer, torch.optim.Optimizer):
            return original(optimizer, *args, **kwargs)
        step, own = optimizer.step, vars(optimizer).get("step")

        def first_step() -> Any:
            is_counted = any(group.get("lr") for group in optimizer.param_groups)
            if not (is_counted and acts(ID, "a dummy step counted as the first; made it idle")):
                return step()
            return None if optimizer.state else _idle(optimizer, step)

        optimizer.step = first_step
        try:
            return original(optimizer, *args, **kwargs)
        finally:
            if vars(optimizer).get("step") is first_step:  # it has put its own there, or raised
                del optimizer.step
                vars(optimizer).update({"step": own} if own else {})

    return fully_shard_optimizer


def _idle(optimizer: Any, step: Function) -> None:
    names = ("lr", "weight_decay")
    settings = [{n: group[n] for n in names if n in group} for group in optimizer.param_groups]
    for group, own in zip(optimizer.param_groups, settings):
        group.update({name: 0 * value for name, value in own.items()})
    try:
        step()
    finally:
        for group, own in zip(optimizer.param_groups, settings):
            group.update(own)
    for counter in (*optimizer.param_groups, *optimizer.state.values()):
        if "step" in counter:  # Transformer Engine counts by group, and torch by parameter
            counter["step"] *= 0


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
    targets=[
        Target(wrap, f"{package}.fully_shard:fully_shard_optimizer(optimizer)", innermost=True)
        for package in PACKAGES.values()
    ],
    report=f"{MEGATRON_LM}/pull/5976",
    upstream_commit="ce8a8a736ffae0a0d254d03042eec57cd1b4fc3c",
)
