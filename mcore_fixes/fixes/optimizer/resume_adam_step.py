"""After a resume with torch's Adam, the step count races ahead, so bias correction is wrong.

The distributed optimizer gives all parameters one `step` tensor, which each of them then
increments. We give each its own, with the count that was saved.
"""

from __future__ import annotations

from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import SHARDED_OPTIMIZER

ID = "resume-adam-step"


def wrap(original: Function) -> Function:
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, state_dict, *args, **kwargs)
        found = _sharing_a_step(self, state_dict)
        if found and acts(ID, "all parameters shared one step count; gave each its own"):
            for state in found[0]:
                state["step"] = state["step"].new_full((), found[1])
        return result

    return load_state_dict


@inspection(ID)
def _sharing_a_step(optimizer: Any, state_dict: Any) -> Any:
    """Those states, and the saved count: one sharding format overwrites it with the live one."""
    import torch

    states = [s for s in optimizer.optimizer.state.values() if torch.is_tensor(s.get("step"))]
    if len({id(state["step"]) for state in states}) == len(states):
        return None
    return states, state_dict["optimizer"]["param_groups"][0]["step"]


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
    targets=[Target(wrap, f"{SHARDED_OPTIMIZER}.load_state_dict(self, state_dict)")],
)
