"""Nothing sets the scale of the sparse-attention indexer's loss.

Its gradient is injected with a scale of 1, whatever the loss scale and the number of microbatches.
We set it where the schedule sets that of the other auxiliary losses.
"""

from __future__ import annotations

import sys
from typing import Any

from ...engine.gate import is_on, never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments, parameter_names
from .._upstream import MEGATRON_LM, SCHEDULES

ID = "indexer-loss-scale"
DSA = "megatron.core.transformer.experimental_attention_variant.dsa"
IS_OURS = "_mcore_fixes_is_ours"  # the attribute of the tensor that holds the scale
MESSAGE = (
    "The indexer's loss would ignore the loss scale and the number of microbatches. The fix scales "
    "it like the model's loss."
)


def wrap(original: Function) -> Function:
    names = parameter_names(original)

    def forward_step_calc_loss(*args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        _set_scale(Arguments(names, args, kwargs))
        return outputs

    return forward_step_calc_loss


@never_raises(ID)
def _set_scale(arguments: Arguments) -> None:
    import torch

    scaler = getattr(sys.modules.get(DSA), "DSAIndexerLossAutoScaler", None)
    if scaler is None:
        return
    present = scaler.main_loss_backward_scale
    if present is not None and not hasattr(present, IS_OURS):
        return  # the trainer or a backport sets it
    config = arguments.get("config")
    factor = (arguments.get("cp_group_size") or config.context_parallel_size) / arguments.get(
        "num_microbatches"
    )
    factor = 1 if config.calculate_per_token_loss else factor
    scale = torch.ones(1, device=torch.cuda.current_device())
    if config.grad_scale_func is not None:
        scale = config.grad_scale_func(scale)
    is_one = factor == 1 and not config.fp16
    # It is set at 1 too, or the backward pass would put its own tensor there.
    if is_on(ID) if is_one else should_fix(ID, MESSAGE):
        scaler.set_loss_scale(scale * factor)
        setattr(scaler.main_loss_backward_scale, IS_OURS, True)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="The sparse-attention indexer's loss ignores the microbatches and the loss scale",
    example="Four microbatches each give the indexer a gradient of 1, and those add up to 4. They "
    "should average to 1.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16", fixed_in="0.19")},
    triggers=[
        When("dsa_indexer_loss_coeff and fp16"),
        When(
            "dsa_indexer_loss_coeff and not calculate_per_token_loss",
            only_if="the number of microbatches is not the CP size",
        ),
    ],
    check_finds=("gradient",),
    targets=[
        Target(
            wrap,
            f"{SCHEDULES}:forward_step_calc_loss(model, output_tensor, loss_func, config)",
            only_if="config.dsa_indexer_loss_coeff",
        )
    ],
    report=f"{MEGATRON_LM}/issues/4070",
)
