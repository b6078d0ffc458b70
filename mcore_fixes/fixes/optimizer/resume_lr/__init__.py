"""A resumed run ignores a new --lr, mixes up its groups' rates, or has the wrong weight decay.

These are three bugs, in `override`, `pairing` and `weight_decay`. The first two share the wrapper
of the optimizers' `load_state_dict`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....fix import Damage, Fix, Function, Releases, Target, When
from ... import _optimizers
from ..._upstream import DISTRIBUTED_OPTIMIZER, MEGATRON_LM, OPTIMIZER
from . import override, pairing, weight_decay
from .groups import ID, get_param_groups

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

SCHEDULER = "megatron.core.optimizer_param_scheduler:OptimizerParamScheduler"
OPTIMIZERS = (
    f"{OPTIMIZER}:FP32Optimizer",
    f"{OPTIMIZER}:Float16OptimizerWithFloat16Params",
    DISTRIBUTED_OPTIMIZER,
)


def wrap_load(original: Function) -> Function:
    def load_state_dict(
        self: MegatronOptimizer, state_dict: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        groups_before = [dict(group) for group in get_param_groups(self)]
        # The groups have to be paired rightly first. Then the override beats what they loaded.
        with pairing.pairing_rightly(self, state_dict) as paired_state_dict:
            result = original(self, paired_state_dict, *args, **kwargs)
        override.restore_own_limits(self, groups_before)
        return result

    return load_state_dict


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
        When(
            "not override_opt_param_scheduler and not use_checkpoint_opt_param_scheduler",
            only_if="the trainer is NeMo 2 or ms-swift, and the job asks for another learning rate "
            "than the checkpoint has",
        ),
        When("decoupled_lr", releases=Releases("0.16", fixed_in="0.19")),
    ],
    check_finds=("update",),
    targets=[
        *_optimizers.TARGETS,
        Target(override.wrap_scheduler, f"{SCHEDULER}.__init__(self)"),
        Target(weight_decay.wrap, f"{SCHEDULER}.load_state_dict(self)", innermost=True),
        *(
            Target(wrap_load, f"{name}.load_state_dict(self, state_dict)", innermost=True)
            for name in OPTIMIZERS
        ),
    ],
    report=f"{MEGATRON_LM}/issues/1138",
)
