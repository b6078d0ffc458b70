"""Loading optimizer state into a run whose experts have gained or lost an optimizer of their own.

A checkpoint that can be resharded stores each tensor under its parameter's name, so those load.
Only the parameter groups' settings lie under the wrong optimizer, and we move them. Other formats
cannot be converted, and get an error that says why.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Dict, Iterable

from ....engine.gate import is_on, never_raises
from ....fix import Function
from ..._optimizers import get_inner
from ..._upstream import NO_LOAD_OPTIM

if TYPE_CHECKING:
    from megatron.core.optimizer import ChainedOptimizer

ID = "expert-grad-group"
WAYS_OUT = (
    "Optimizer state in this format cannot be converted. Resume with the layout and the fixes that "
    f"saved it. Failing that, {NO_LOAD_OPTIM}"
)
SAVED_AS_ONE = (
    "mcore-fixes: The experts of this run have their own optimizer, but the checkpoint has only "
    f"one. At EP=1, {ID} gives them their own if expert TP differs from TP. So the checkpoint was "
    f"saved in another layout, or with that fix off. {WAYS_OUT}"
)
SAVED_AS_TWO = (
    "mcore-fixes: The checkpoint has a separate optimizer for the experts, but this run has only "
    f"one. Experts have their own at EP>1 and, under {ID}, if expert TP differs from TP. So the "
    f"checkpoint was saved in such a layout. {WAYS_OUT}"
)
CHAIN_PREFIX = "chained_"  # of the keys in a checkpoint that cannot be resharded
GROUP_IDENTITY = ("wd_mult", "lr_mult", "is_decoupled_lr")
GROUP_BOUNDS = ("max_lr", "min_lr")

StateDict = Dict[Any, Any]


def wrap_load_state_dict(original: Function) -> Function:
    def load_state_dict(self: ChainedOptimizer, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        mismatch = _describe_other_chain(self, state_dict)
        if not mismatch or not is_on(ID):
            return original(self, state_dict, *args, **kwargs)
        regrouped = _regroup(self, state_dict)
        if regrouped is not None:
            return original(self, regrouped, *args, **kwargs)
        try:
            return original(self, state_dict, *args, **kwargs)
        except Exception as error:
            raise RuntimeError(mismatch) from error

    return load_state_dict


@never_raises(ID)
def _describe_other_chain(chain: ChainedOptimizer, state_dict: Any) -> str | None:
    """The error message, if the state is for another number of optimizers than the chain has."""
    from megatron.core import parallel_state

    keys = list(state_dict) if isinstance(state_dict, dict) else list(range(len(state_dict)))
    positions = [key for key in keys if isinstance(key, int)]
    if len(chain.chained_optimizers) == 1 and len(positions) > 1:
        saved = [get_inner(state_dict[position]) for position in positions]
        message, groups = SAVED_AS_TWO, [g for each in saved for g in each.get("param_groups", [])]
    elif len(chain.chained_optimizers) > 1 and (len(keys) == 1 or positions != keys):
        message, groups = SAVED_AS_ONE, chain.param_groups
    else:
        return None
    has_experts = any(group.get("is_expert_parallel") for group in groups)
    has_ep = parallel_state.get_expert_model_parallel_world_size() > 1
    return message if has_experts and not has_ep else None


@never_raises(ID)
def _regroup(chain: ChainedOptimizer, state_dict: Any) -> StateDict | None:
    """The state as this chain takes it, or None if it is not from a reshardable checkpoint.

    `dist_checkpointing.load` has put the tensors where this run wants them, and beside them the
    settings as they were saved. One of the two is by position in the chain, and the other is not.
    """
    from megatron.core.dist_checkpointing.dict_utils import merge

    if not isinstance(state_dict, dict):
        return None
    by_position = [state_dict[key] for key in sorted(k for k in state_dict if isinstance(k, int))]
    single = {key: value for key, value in state_dict.items() if not isinstance(key, int)}
    if not by_position or not single:
        return None
    optimizers = chain.chained_optimizers
    loaded, saved = ([single], by_position) if len(optimizers) == 1 else (by_position, [single])
    saved_groups = [group for each in saved for group in get_inner(each)["param_groups"]]

    states = []
    for optimizer, tensors in zip(optimizers, loaded):
        groups = [_find_settings(live, saved_groups) for live in optimizer.param_groups]
        if None in groups:
            return None
        settings = copy.deepcopy(saved[0])
        get_inner(settings)["param_groups"] = groups
        states.append(merge(settings, tensors))
    return states[0] if len(states) == 1 else dict(enumerate(states))


def _find_settings(live: StateDict, saved_groups: list[StateDict]) -> StateDict | None:
    """The saved settings for a live parameter group, be they of dense parameters or of experts."""

    def alike(groups: list[StateDict], names: Iterable[str]) -> list[StateDict]:
        return [g for g in groups if all(g.get(name) == live.get(name) for name in names)]

    candidates = alike(saved_groups, GROUP_IDENTITY)
    candidates = alike(candidates, GROUP_BOUNDS) or candidates
    if len({tuple(group.get(name) for name in GROUP_BOUNDS) for group in candidates}) != 1:
        return None
    settings = copy.deepcopy(candidates[0])
    settings["is_expert_parallel"] = live["is_expert_parallel"]
    steps = [group["step"] for group in saved_groups if "step" in group]
    if steps:  # FusedAdam counts by group, and not in a group that is empty on this rank
        settings["step"] = max(steps)
    return settings


def wrap_load(original: Function) -> Function:
    def load(sharded_state_dict: Any, checkpoint_dir: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(sharded_state_dict, checkpoint_dir, *args, **kwargs)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # as torch's CheckpointException is
            if is_on(ID):
                mismatch = _describe_other_prefixes(sharded_state_dict, checkpoint_dir)
                if mismatch:
                    raise RuntimeError(mismatch) from error
            raise

    return load


def _describe_other_prefixes(sharded_state_dict: StateDict, checkpoint_dir: str) -> str | None:
    from megatron.core.dist_checkpointing import load_tensors_metadata
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    try:
        wanted = [getattr(value, "key", "") for value in nested_values(sharded_state_dict)]
        saved = list(load_tensors_metadata(checkpoint_dir))
    except Exception:  # then the load failed for another reason
        return None
    if not all(any("optimizer." in key for key in keys) for keys in (wanted, saved)):
        return None
    if not any("experts." in key for key in wanted):
        return None
    wants_chain = any(key.startswith(CHAIN_PREFIX) for key in wanted)
    has_chain = any(key.startswith(CHAIN_PREFIX) for key in saved)
    if wants_chain == has_chain:
        return None
    return SAVED_AS_ONE if wants_chain else SAVED_AS_TWO
