"""A resume can drop Adam's moments without a word.

A new distributed optimizer has no moments, so without `is_loading=True` it asks the checkpoint for
none. By the time that it is loaded the file is closed, so all that we can do is stop the job.
"""

from __future__ import annotations

from typing import Any, Iterator

from ...engine import settings
from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import DISTRIBUTED_OPTIMIZER

ID = "resume-without-is-loading"
MESSAGE = (
    "The optimizer is being loaded with the step count of a trained model, but without Adam's "
    "moments. Call optimizer.sharded_state_dict with is_loading=True when you resume."
)


def wrap(original: Function) -> Function:
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if _lacks_moments(self, state_dict) and should_fix(ID, f"{MESSAGE} The fix stops the job."):
            raise ValueError(
                f"mcore-fixes: {MESSAGE} To go on without them, add {ID} to {settings.DISABLE}."
            )
        return original(self, state_dict, *args, **kwargs)

    return load_state_dict


@never_raises(ID)
def _lacks_moments(optimizer: Any, state_dict: dict[str, Any]) -> bool:
    if state_dict.get("param_state_sharding_type") != "dp_reshardable":
        return False  # the other formats raise by themselves
    has_stepped = any(group.get("step") for group in state_dict["optimizer"]["param_groups"])
    states = [s for s in _list_states(state_dict["param_state"]) if not s.get("padding")]
    is_adam = optimizer.config.optimizer == "adam"
    return bool(is_adam and has_stepped and states) and not any("exp_avg" in s for s in states)


def _list_states(tree: Any) -> Iterator[dict[str, Any]]:
    """They lie under the buffer, the dtype and the bucket."""
    if isinstance(tree, dict) and "param" in tree:
        yield tree
    elif isinstance(tree, (dict, list)):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _list_states(branch)


FIX = Fix(
    id=ID,
    damage=Damage.LOST_STATE,
    symptom="A resume without is_loading=True silently drops Adam's moments",
    example="A state of step 3 that has no moments is accepted. It should be refused.",
    checkpoints="Existing checkpoints are sound. A run that resumed with this bug took its next "
    "steps with new moments and the old step count.",
    affected={"megatron-core": Releases("0.15")},
    triggers=[
        When(
            "use_distributed_optimizer and load and not no_load_optim",
            only_if="the trainer leaves out is_loading=True, as AReaL has",
        )
    ],
    needs_own_code=True,
    targets=[Target(wrap, f"{DISTRIBUTED_OPTIMIZER}.load_state_dict(self, state_dict)")],
)
