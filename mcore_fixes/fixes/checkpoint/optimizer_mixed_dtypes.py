"""With fp32 and 16-bit parameters in one group, optimizer state is filed under the wrong ones.

The distributed optimizer puts a group's fp32 parameters first, but saves and loads their state by
the places that they had before. We correct those places, and mark what is saved. A checkpoint
without the mark is loaded by the old places, which undoes its swap in the layout that saved it.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Dict, Tuple

from ...engine.gate import is_on, never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .. import _optimizers
from .._calls import replacing_attribute
from .._upstream import DISTRIBUTED_OPTIMIZER, MEGATRON_LM

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    Places = Dict[Tensor, Tuple[int, int]]  # by parameter: its group, and its position in that

ID = "optimizer-mixed-dtypes"
MARK = "state_follows_main_params"  # a key of each saved parameter group
PLACES = "model_param_group_index_map"
OLD_PLACES = "_mcore_fixes_old_places"  # the optimizer's attribute, if any place was wrong
FORMATS = ("dp_zero", "dp_reshardable", "fs_bucket_space", "fully_reshardable", "fs_model_space")
MESSAGE = (
    "This distributed optimizer holds fp32 and 16-bit parameters in one group, so its checkpoints "
    "would file their state under each other. The fix files it rightly."
)
SCRAMBLED = (
    f"mcore-fixes: The optimizer state that was loaded belongs to other parameters. It was saved "
    f"without {ID}, and then loads rightly only into the layout that saved it. Resume once in that "
    "layout and save anew, or resume with --no-load-optim. No weight has changed yet."
)


def wrap_init(original: Function) -> Function:
    def __init__(self: DistributedOptimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        right = _find_right_places(self)
        if right and right != getattr(self, PLACES) and should_fix(ID, MESSAGE):
            vars(self).update({OLD_PLACES: getattr(self, PLACES), PLACES: right})

    return __init__


@never_raises(ID)
def _find_right_places(optimizer: DistributedOptimizer) -> Places:
    # Megatron-FSDP has no such groups, and neither has a rank without parameters.
    of_fp32 = getattr(optimizer, "model_fp32_groups", [])
    of_16_bits = getattr(optimizer, "model_float16_groups", [])
    return {
        parameter: (group_index, position)
        for group_index, (first, second) in enumerate(zip(of_fp32, of_16_bits))
        for position, parameter in enumerate([*first, *second])
    }


def wrap_state_dict(original: Function) -> Function:
    """Every rank marks, since the groups are saved from one rank, which may hold a single dtype."""

    def state_dict(self: DistributedOptimizer, *args: Any, **kwargs: Any) -> Any:
        state = original(self, *args, **kwargs)
        for group in _find_groups_to_mark(self, state) or ():
            group[MARK] = True
        return state

    return state_dict


@never_raises(ID)
def _find_groups_to_mark(optimizer: DistributedOptimizer, state: Any) -> list[dict[str, Any]]:
    has_16_bits = optimizer.config.bf16 or optimizer.config.fp16
    if not (has_16_bits and hasattr(optimizer, "model_fp32_groups") and is_on(ID)):
        return []
    return list(state["optimizer"]["param_groups"])


def wrap_template(original: Function) -> Function:
    """Read in place, an unmarked checkpoint would overwrite state before we could sort it."""

    def sharded_state_dict(self: DistributedOptimizer, *args: Any, **kwargs: Any) -> Any:
        state = original(self, *args, **kwargs)
        is_loading = kwargs.get("is_loading", args[1:2] == (True,))
        if is_loading and _could_be_saved_by_old_places(self):
            _detach_from_live_state(self, state["param_state"])
        return state

    return sharded_state_dict


def _list_displaced(optimizer: DistributedOptimizer) -> list[Any]:
    old: Places = getattr(optimizer, "__dict__", {}).get(OLD_PLACES, {})
    return [each for each in old if old[each] != getattr(optimizer, PLACES)[each]]


@never_raises(ID)
def _could_be_saved_by_old_places(optimizer: DistributedOptimizer) -> bool:
    """Saving raises unless each displaced shard has the size of the one that takes its place."""

    def size_at(places: Places, parameter: Tensor) -> int:
        group_index, position = places[parameter]
        return len(optimizer.optimizer.param_groups[group_index]["params"][position])

    displaced = _list_displaced(optimizer)
    return bool(displaced) and all(
        size_at(getattr(optimizer, PLACES), each) == size_at(getattr(optimizer, OLD_PLACES), each)
        for each in displaced
    )


def _detach_from_live_state(optimizer: DistributedOptimizer, template: Any) -> None:
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    live = map(optimizer._get_main_param_and_optimizer_states, _list_displaced(optimizer))
    addresses = {tensor.data_ptr() for tensors in live for tensor in tensors.values()}
    for entry in nested_values({"state": template}):
        if hasattr(entry, "key") and hasattr(entry.data, "data_ptr"):
            entry.data = entry.data.clone() if entry.data.data_ptr() in addresses else entry.data


def wrap_loader(original: Function) -> Function:
    def load_parameter_state(self: DistributedOptimizer, *args: Any, **kwargs: Any) -> Any:
        if not _could_be_saved_by_old_places(self) or MARK in self.optimizer.param_groups[0]:
            return original(self, *args, **kwargs)
        _optimizers.before_the_next_step((ID, id(self)), partial(_stop_if_scrambled, self))
        with replacing_attribute(self, PLACES, getattr(self, OLD_PLACES)):
            return original(self, *args, **kwargs)

    return load_parameter_state


def _stop_if_scrambled(optimizer: DistributedOptimizer) -> None:
    if _differs_from_the_model(optimizer):
        raise RuntimeError(SCRAMBLED)


@never_raises(ID)
def _differs_from_the_model(optimizer: DistributedOptimizer) -> bool:
    for parameter in _list_displaced(optimizer):
        own = optimizer._get_model_param_range_map(parameter)["param"]
        shard = parameter.detach().flatten()[own.start : own.end].float()
        main = optimizer._get_main_param_and_optimizer_states(parameter)["param"]
        # The precision-aware optimizer may keep only the bits that the model's weight lacks.
        if main.is_floating_point() and (main.to(shard) - shard).norm() > 0.02 * shard.norm():
            return True
    return False


FIX = Fix(
    id=ID,
    damage=Damage.CORRUPT_FILE,
    symptom="With fp32 and 16-bit parameters in one group, optimizer state is saved under the "
    "wrong ones",
    example="A bf16 weight of 1 comes before an fp32 weight of 2. Their main weights are saved as "
    "2 and 1. They should be saved as 1 and 2.",
    checkpoints="Existing checkpoints still resume in the layout that saved them. In another "
    "layout their state is scrambled, and the job stops. New ones of such a model need the fix, or "
    "megatron-core 0.20, to load rightly.",
    affected={"megatron-core": Releases("0.11", fixed_in="0.20")},
    triggers=[
        When(
            "use_distributed_optimizer and (bf16 or fp16) and (save or load)",
            only_if="the model keeps some parameters in fp32",
        )
    ],
    targets=[
        Target(wrap_init, f"{DISTRIBUTED_OPTIMIZER}.__init__(self)"),
        Target(wrap_state_dict, f"{DISTRIBUTED_OPTIMIZER}.state_dict(self)"),
        Target(wrap_template, f"{DISTRIBUTED_OPTIMIZER}.sharded_state_dict(self)"),
        Target(
            wrap_loader,
            *(
                f"{DISTRIBUTED_OPTIMIZER}.load_parameter_state_from_{each}(self)"
                for each in FORMATS
            ),
        ),
        *_optimizers.TARGETS,
    ],
    report=f"{MEGATRON_LM}/issues/5835",
)
