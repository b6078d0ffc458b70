"""After a resume with torch's Adam, the step count races ahead, so bias correction is wrong.

The distributed optimizer gives all parameters one `step` tensor, which each of them then
increments. We give each its own, with the count that was saved.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import DISTRIBUTED_OPTIMIZER

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

ID = "resume-adam-step"
MESSAGE = (
    "After loading, all parameters share one Adam step count, which each of them would increment. "
    "The fix gives each parameter its own."
)


def wrap(original: Function) -> Function:
    def load_state_dict(
        self: DistributedOptimizer, state_dict: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        result = original(self, state_dict, *args, **kwargs)
        saved_step = _read_saved_step_if_shared(self, state_dict)
        if saved_step is not None and should_fix(ID, MESSAGE):
            for state in _list_states_with_a_step(self):
                state["step"] = state["step"].new_full((), saved_step)
        return result

    return load_state_dict


def _list_states_with_a_step(optimizer: DistributedOptimizer) -> list[dict[str, Tensor]]:
    import torch

    return [
        state for state in optimizer.optimizer.state.values() if torch.is_tensor(state.get("step"))
    ]


@never_raises(ID)
def _read_saved_step_if_shared(
    optimizer: DistributedOptimizer, state_dict: dict[str, Any]
) -> float | None:
    """From the checkpoint, because one sharding format overwrites the loaded count."""
    steps = [state["step"] for state in _list_states_with_a_step(optimizer)]
    if len(set(map(id, steps))) == len(steps):
        return None
    return float(state_dict["optimizer"]["param_groups"][0]["step"])


FIX = Fix(
    id=ID,
    damage=Damage.LOST_STATE,
    symptom="Without TE and apex, Adam's step count races ahead after a resume",
    example="With two parameters, three steps, a resume and one more step, the count is 5. It "
    "should be 4.",
    checkpoints="Existing checkpoints still load. One that was saved after an affected resume "
    "holds too high a step count.",
    affected={"megatron-core": Releases("0.10")},
    requires="load and not finetune and not no_load_optim",
    triggers=[
        When(
            "use_distributed_optimizer and transformer_impl == 'local'",
            only_if="the image has neither Transformer Engine nor apex",
        )
    ],
    patch_needs=("offload-adam-step",),
    check_finds=("update",),
    targets=[Target(wrap, f"{DISTRIBUTED_OPTIMIZER}.load_state_dict(self, state_dict)")],
)
