"""A resumed run ignores a new --lr, mixes up its groups' rates, or has the wrong weight decay.

Loading the optimizer restores each group's bounds, which beat the scheduler's: under
override_opt_param_scheduler we keep the group's own. Megatron pairs saved groups with live ones by
a key that is ambiguous, or that holds the bounds and so raises: we pair them, and lend both sides
keys that agree. And the scheduler steps before it restores weight decay: we step it again, by 0.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM, OPTIMIZER, SHARDED_OPTIMIZER

ID = "resume-lr"
SCHEDULER = "megatron.core.optimizer_param_scheduler:OptimizerParamScheduler"
BOUNDS = ("max_lr", "min_lr", "start_wd", "end_wd")
OVERRIDES = "_mcore_fixes_keeps_its_bounds"
LENT = "is_decoupled_lr"  # a part of every release's key, which loading does not otherwise read


def wrap_scheduler(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _tell_the_optimizers(self)

    return __init__


@inspection(ID)
def _tell_the_optimizers(scheduler: Any) -> None:
    optimizers = [scheduler.optimizer]
    for each in optimizers:  # grows
        vars(each)[OVERRIDES] = scheduler.override_opt_param_scheduler
        optimizers += vars(each).get("chained_optimizers", ())


def wrap_load(original: Function) -> Function:
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        groups = _groups(self)
        if not groups:
            return original(self, state_dict, *args, **kwargs)
        own, lent = [dict(group) for group in groups], _paired(groups, state_dict)
        if lent and acts(ID, "saved and live parameter groups were mispaired; paired them"):
            state_dict, partners = lent
        else:
            partners = []
        try:
            for index, group in enumerate(groups if partners else ()):
                group[LENT] = index
            result = original(self, state_dict, *args, **kwargs)
        finally:
            for each in (groups, _groups(self)) if partners else ():
                for group, before in zip(each, own):
                    _take(group, before, [LENT])
        overrides = vars(self).get(OVERRIDES)
        for group, right in zip(_groups(self), own if overrides else partners):
            if _bounds(group) != _bounds(right) and (
                partners or acts(ID, "the checkpoint's rates beat the override; kept the new ones")
            ):
                _take(group, right, BOUNDS)
        return result

    return load_state_dict


@inspection(ID)
def _groups(optimizer: Any) -> list[dict[str, Any]]:
    return list(getattr(optimizer.optimizer, "param_groups", ()))


def _bounds(group: dict[str, Any]) -> list[Any]:
    return [group.get(name) for name in BOUNDS]


def _take(group: dict[str, Any], source: dict[str, Any], names: Any) -> dict[str, Any]:
    for name in names:
        group.pop(name, None)
    group.update({name: source[name] for name in names if name in source})
    return group


@inspection(ID)
def _paired(groups: list[Any], state_dict: Any) -> Any:
    """If Megatron would mispair them: the state dict with lent keys, and each group's partner."""
    names = vars(sys.modules[OPTIMIZER]).get("param_group_identifier_keys")  # or it goes by order
    inner = state_dict.get("optimizer", state_dict)
    saved = inner.get("param_groups")
    if not names or not saved or len(saved) != len(groups):
        return None

    def key(group: Any, without: Any = ()) -> list[Any]:
        return [group.get(n, group.get(f"pre_{n}")) or None for n in names if n not in without]

    theirs = [key(group) for group in saved]
    if all(theirs.count(key(group)) == 1 for group in groups):
        return None
    copies, partners = list(saved), []
    for index, group in enumerate(groups):
        peers = [i for i, each in enumerate(groups) if key(each, BOUNDS) == key(group, BOUNDS)]
        places = [i for i, each in enumerate(saved) if key(each, BOUNDS) == key(group, BOUNDS)]
        if len(places) != len(peers):
            return None
        by_bounds = {repr(_bounds(saved[i])): i for i in places}
        is_same = len(by_bounds) == len(peers) and by_bounds.keys() == {
            repr(_bounds(groups[i])) for i in peers
        }
        place = by_bounds[repr(_bounds(group))] if is_same else places[peers.index(index)]
        copies[place] = _take({**saved[place], LENT: index}, group, BOUNDS)
        partners.append(saved[place])
    new = {**inner, "param_groups": copies}
    return (new if inner is state_dict else {**state_dict, "optimizer": new}), partners


def wrap_scheduler_load(original: Function) -> Function:
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = _decays(self)
        result = original(self, *args, **kwargs)
        if (
            _decays(self) != before
            and _is_stale(self)
            and acts(ID, "weight decay was set before the checkpoint's was read; set it again")
        ):
            self.step(increment=0)
        return result

    return load_state_dict


@inspection(ID)
def _decays(scheduler: Any) -> list[Any]:
    return [scheduler.start_wd, scheduler.end_wd, scheduler.wd_incr_steps, scheduler.wd_incr_style]


@inspection(ID)
def _is_stale(scheduler: Any) -> bool:
    by_group = len(inspect.signature(scheduler.get_wd).parameters)
    return any(
        group["weight_decay"] != scheduler.get_wd(*[group][:by_group]) * group.get("wd_mult", 1.0)
        for group in scheduler.optimizer.param_groups
    )


FIX = Fix(
    id=ID,
    damage=Damage.LOST_STATE,
    symptom="A resumed run ignores or refuses a new --lr, or gets another parameter group's "
    "learning rate",
    example="Saved at rate 6 and weight decay 0.1, and resumed at rate 1 with "
    "override_opt_param_scheduler, a run goes on at 6, or raises. It should go on at 1.",
    checkpoints="Existing checkpoints still load. One that was saved after an affected resume "
    "was trained with the wrong learning rate, and holds that rate.",
    affected={"megatron-core": Releases("0.9")},
    requires="load and not finetune and not no_load_optim",
    triggers=[
        When(
            "override_opt_param_scheduler or use_checkpoint_opt_param_scheduler",
            only_if="the job asks for another learning rate or weight decay than the checkpoint "
            "has",
        ),
        When("decoupled_lr", releases=Releases("0.16", fixed_in="0.19")),
    ],
    targets=[
        Target(wrap_scheduler, f"{SCHEDULER}.__init__(self)"),
        Target(wrap_scheduler_load, f"{SCHEDULER}.load_state_dict(self)", innermost=True),
        *(
            Target(wrap_load, f"{optimizer}.load_state_dict(self, state_dict)", innermost=True)
            for optimizer in (
                f"{OPTIMIZER}:FP32Optimizer",
                f"{OPTIMIZER}:Float16OptimizerWithFloat16Params",
                SHARDED_OPTIMIZER,
            )
        ),
    ],
    report=f"{MEGATRON_LM}/issues/1138",
)
