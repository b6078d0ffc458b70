"""Logging the MoE losses hangs a pipeline in which some stage has no MoE layer.

Each loss's values are all-reduced over the stages. A stage that has recorded none stays away, or
under multi-token prediction brings too short a tensor. We give it zeros of the right length.
"""

from __future__ import annotations

import sys
from typing import Any

from ....fix import NOT_INVOLVED, Damage, Fix, Function, NotNeeded, Releases, Target, When
from ..._calls import parameter_names
from ..._upstream import MEGATRON_LM
from .._router import MOE_UTILS
from . import missing_names, short_values
from .short_values import ID

REDUCE = "reduce_aux_losses_tracker_across_ranks"


def _trainer_names_the_losses() -> bool:
    return "track_names" in parameter_names(getattr(sys.modules[MOE_UTILS], REDUCE), REDUCE)


def wrap_save(original: Function) -> Function:
    if _trainer_names_the_losses():
        raise NotNeeded("The trainer tells every stage the names of the losses.")

    def save_to_aux_losses_tracker(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        missing_names.announce_losses()
        return result

    return save_to_aux_losses_tracker


def wrap_reduce(original: Function) -> Function:
    trainer_names_the_losses = _trainer_names_the_losses()

    def reduce_aux_losses_tracker_across_ranks(*args: Any, **kwargs: Any) -> Any:
        if trainer_names_the_losses:
            short_values.pad_short_values()
        else:
            missing_names.fill_in_missing_losses()
        return original(*args, **kwargs)

    return reduce_aux_losses_tracker_across_ranks


FIX = Fix(
    id=ID,
    damage=Damage.HANG,
    symptom="Training hangs at the first log line if a pipeline stage has no MoE layer",
    example="At PP=2 with an MoE layer on the last stage only, and from 0.13 with multi-token "
    "prediction, track_moe_metrics hangs or aborts. It should log the loss.",
    checkpoints=NOT_INVOLVED,
    affected={"megatron-core": Releases("0.8", fixed_in="0.17", but=("0.12",))},
    requires="num_experts and pipeline_model_parallel_size > 1",
    triggers=[
        When(releases=Releases(fixed_in="0.12"), only_if="some pipeline stage has no MoE layer"),
        When("mtp_num_layers", only_if="some pipeline stage has no MoE layer"),
    ],
    targets=[
        Target(
            short_values.wrap_track, f"{MOE_UTILS}:track_moe_metrics(loss_scale)", innermost=True
        ),
        Target(wrap_save, f"{MOE_UTILS}:save_to_aux_losses_tracker(name, loss)"),
        Target(wrap_reduce, f"{MOE_UTILS}:{REDUCE}", innermost=True),
    ],
    report=f"{MEGATRON_LM}/issues/1444",
    upstream_commit="c7be214c67e84819fb9518eabc38d20ec7259655",
)
