"""The one wrapper of the schedule's step, which three fixes share.

aux-loss-scale corrects the scale that the step sets for the router's losses. cp-masked-loss and
empty-microbatch correct the count of tokens that the step divides the loss by.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, Callable

from ..engine.gate import is_watching, note_entered
from ..fix import Function, NotNeeded, Target
from ._calls import Arguments, parameter_names
from ._step import LossOutput, Step
from ._upstream import SCHEDULES


def wrap(original: Function) -> Function:
    # Imported here, because these modules import this one for its target.
    from .loss import cp_masked_loss, empty_microbatch
    from .moe.aux_loss_scale import causes as aux_loss_scale
    from .moe.aux_loss_scale import loss_scale, token_count

    has_calc_loss = "forward_step_calc_loss" in vars(sys.modules[SCHEDULES])
    if has_calc_loss and original.__name__ == "forward_step":
        raise NotNeeded("forward_step leaves the loss to forward_step_calc_loss.")
    names = parameter_names(original)

    def correct_loss(step: Step, outputs: Any) -> Any:
        if is_watching(aux_loss_scale.ID):
            token_count.note_loss_output(step, outputs)
        if not isinstance(outputs, (tuple, list)) or len(outputs) != len(LossOutput._fields):
            return outputs
        output = LossOutput(*outputs)
        # CP has to average the real counts, before a 0 is replaced by 1.
        if is_watching(cp_masked_loss.ID):
            output = cp_masked_loss.average_tokens_over_cp(step, output)
        if is_watching(empty_microbatch.ID):
            output = empty_microbatch.avoid_zero_tokens(step, output)
        return output

    def step_function(*args: Any, **kwargs: Any) -> Any:
        note_entered(__name__)
        step = Step(original, Arguments(names, args, kwargs))
        # The new loss function refers to `step`. If `step` held it in turn, that cycle would keep
        # the microbatch's activations until Python's collector runs, which --manual-gc turns off.
        intercepted = Arguments(names, args, kwargs)
        _intercept_loss(intercepted, partial(correct_loss, step))
        with loss_scale.correcting(step):
            return intercepted.pass_to(original)

    return step_function


def _intercept_loss(arguments: Arguments, correct: Callable[[Any], Any]) -> None:
    """Have what the trainer's loss function returns go through `correct`."""
    if arguments.get("collect_non_loss_data"):
        return
    loss_func, forward_step_func = arguments.get("loss_func"), arguments.get("forward_step_func")
    if callable(loss_func):
        arguments["loss_func"] = partial(_call_loss, loss_func, correct)
    elif callable(forward_step_func):  # up to 0.13 the step gets the loss function from this one
        arguments["forward_step_func"] = partial(_call_forward, forward_step_func, correct)


def _call_loss(loss_func: Function, correct: Function, *args: Any, **kwargs: Any) -> Any:
    return correct(loss_func(*args, **kwargs))


def _call_forward(forward_step_func: Function, correct: Function, *args: Any, **kwargs: Any) -> Any:
    output, loss_func = forward_step_func(*args, **kwargs)
    return output, partial(_call_loss, loss_func, correct)


STEP_TARGET = Target(
    wrap,
    f"{SCHEDULES}:forward_step_calc_loss(model, output_tensor, loss_func, config)",
    f"{SCHEDULES}:forward_step(forward_step_func, data_iterator, model, num_microbatches)",
    innermost=True,
    runs_in="MegatronModule",
)
