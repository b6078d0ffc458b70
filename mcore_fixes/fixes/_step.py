"""The schedule's step that calls the trainer's loss function, and scales the losses."""

from __future__ import annotations

import copy
import sys
from types import SimpleNamespace
from typing import Any, Callable

from ..fix import Function, NotNeeded, Target
from ._calls import argument, replaced
from ._upstream import SCHEDULES

TRUE_COUNT = "_mcore_fixes_true_count"  # on a count of tokens that one of our fixes has raised


def step_target(wrap: Callable[[Function], Function]) -> Target:
    return Target(
        wrap,
        f"{SCHEDULES}:forward_step_calc_loss(model, output_tensor, loss_func, config)",
        f"{SCHEDULES}:forward_step(forward_step_func, data_iterator, model, num_microbatches)",
        innermost=True,
    )


def is_whole_step(step: Function) -> bool:
    """Up to 0.13 `forward_step` does it all. Later it is not the function to wrap."""
    is_whole = step.__name__ == "forward_step"
    if is_whole and "forward_step_calc_loss" in vars(sys.modules[SCHEDULES]):
        raise NotNeeded("leaves the loss to forward_step_calc_loss")
    return is_whole


def config_of(is_whole: bool, args: Any, kwargs: Any) -> Any:
    return argument(args, kwargs, 6 if is_whole else 3, "config")


def adjusting_the_loss(original: Function, adjust: Function) -> Function:
    """`adjust(outputs, config, args, kwargs)` may replace the (loss, tokens, report) of the loss
    function, where the schedule is about to divide the loss by those tokens."""
    is_whole = is_whole_step(original)
    index, name = (0, "forward_step_func") if is_whole else (2, "loss_func")

    def step(*args: Any, **kwargs: Any) -> Any:
        theirs = argument(args, kwargs, index, name)
        config = config_of(is_whole, args, kwargs)
        if not callable(theirs) or getattr(config, "calculate_per_token_loss", True):
            return original(*args, **kwargs)

        def around(loss_func: Any) -> Any:
            def adjusted(*given: Any, **options: Any) -> Any:
                outputs = loss_func(*given, **options)
                counts = not options and isinstance(outputs, (tuple, list)) and len(outputs) == 3
                return (counts and adjust(outputs, config, args, kwargs)) or outputs

            return loss_func and adjusted

        def forward(*given: Any, **options: Any) -> Any:
            output, loss_func = theirs(*given, **options)
            return output, around(loss_func)

        new = replaced(args, kwargs, index, name, forward if is_whole else around(theirs))
        return original(*new[0], **new[1])

    return step


def dry_step(step: Function, given: dict[str, Any], *tokens: Any, **settings: Any) -> Any:
    """The same step for a model that does nothing, whose loss is 0 over those `tokens`."""
    import torch

    config = copy.copy(given["config"])
    vars(config).update(timers=None, grad_scale_func=None, moe_grad_scale_func=None)
    vars(config).update(enable_autocast=False, mtp_num_layers=None)
    vars(config).update(experimental_attention_variant=None, **settings)
    output = torch.zeros((), device="cpu")
    idle: dict[str, Any] = {
        "config": config,
        "model": SimpleNamespace(set_input_tensor=id, model_type=None),
        "forward_step_func": lambda *args: (output, idle["loss_func"]),
        "loss_func": lambda loss: (loss, *tokens, None),
        "output_tensor": output,
        "input_tensor": None,
        "forward_data_store": [],
        "collect_non_loss_data": False,
        "current_microbatch": None,
    }
    return step(**{name: idle.get(name, value) for name, value in given.items()})[0]
