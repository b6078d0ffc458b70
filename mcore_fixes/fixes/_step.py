"""The one wrapper of the schedule's step, which calls the loss function and scales the loss.

Fixes register their corrections with it, and those run in the order of `fixes.ORDER`.
"""

from __future__ import annotations

import copy
import sys
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, ContextManager, NamedTuple

from ..engine import registry
from ..engine.gate import is_watching
from ..fix import Function, NotNeeded, Releases, Target
from . import ORDER
from ._backends import ProbeGroup
from ._calls import Arguments, parameter_names, replacing_attribute
from ._upstream import PARALLEL_STATE, SCHEDULES

if TYPE_CHECKING:
    from torch import Tensor

    from megatron.core.transformer import TransformerConfig

# What a probe turns off, so that it runs none of the trainer's code and sets no other scale.
QUIET_SETTINGS = {
    "timers": None,
    "grad_scale_func": None,
    "moe_grad_scale_func": None,
    "enable_autocast": False,
    "mtp_num_layers": None,
}


class LossOutput(NamedTuple):
    """What a loss function returns, if it counts its tokens."""

    loss: Tensor
    num_tokens: Tensor
    metrics: object


class ScheduleCall(NamedTuple):
    function: Function  # upstream's forward_step_calc_loss, or up to 0.13 its forward_step
    arguments: Arguments
    config: TransformerConfig

    def run_on(self, loss_output: tuple[object, ...], **settings: object) -> Tensor:
        """For a probe: the scaled loss that upstream gives for a model that does nothing."""
        config = copy.copy(self.config)
        vars(config).update(QUIET_SETTINGS, **settings)

        def loss_func(output: Tensor) -> tuple[object, ...]:
            return loss_output

        replacements = {
            "config": config,
            "model": SimpleNamespace(set_input_tensor=lambda tensor: None, model_type=None),
            "forward_step_func": lambda *args: (loss_output[0], loss_func),
            "loss_func": loss_func,
            "output_tensor": loss_output[0],
            "input_tensor": None,
            "forward_data_store": [],
            "collect_non_loss_data": False,
            "current_microbatch": None,
        }
        given = self.arguments.by_name()
        group = partial(ProbeGroup, config.context_parallel_size)
        with replacing_attribute(sys.modules[PARALLEL_STATE], "get_context_parallel_group", group):
            loss: Tensor = self.function(**{n: replacements.get(n, given[n]) for n in given})[0]
        return loss


class Correction(NamedTuple):
    fix_id: str
    releases: Releases
    concerns: Callable[[Any], object]  # whether a model with that config can have the bug
    of_loss: Callable[[ScheduleCall, Any], Any]  # what the loss function returns goes through this
    around: Callable[[ScheduleCall], ContextManager[None]] | None = None


_corrections: dict[str, Correction] = {}


def register(correction: Correction) -> Target:
    _corrections[correction.fix_id] = correction
    return _TARGET


def wrap(original: Function) -> Function:
    has_calc_loss = "forward_step_calc_loss" in vars(sys.modules[SCHEDULES])
    if has_calc_loss and original.__name__ == "forward_step":
        raise NotNeeded("forward_step leaves the loss to forward_step_calc_loss.")
    names = parameter_names(original)
    in_order = [_corrections[fix_id] for fix_id in ORDER if fix_id in _corrections]
    needed = [each for each in in_order if each.releases.include_installed("megatron-core")]

    def step(*args: Any, **kwargs: Any) -> Any:
        registry.entered.add(__name__)
        config: Any = dict(zip(names, args), **kwargs).get("config")
        try:
            due = [each for each in needed if each.concerns(config)]
        except Exception:  # it is no TransformerConfig
            due = []
        due = due and [each for each in due if is_watching(each.fix_id)]
        if not due:
            return original(*args, **kwargs)
        call = ScheduleCall(original, Arguments(names, args, kwargs), config)
        # The new loss function refers to `call`. If `call` held it in turn, that cycle would keep
        # the microbatch's activations until Python's collector runs, which --manual-gc turns off.
        intercepted = Arguments(names, args, kwargs)
        _intercept_loss(intercepted, [partial(each.of_loss, call) for each in due])
        with ExitStack() as stack:
            for each in due:
                if each.around:
                    stack.enter_context(each.around(call))
            return intercepted.pass_to(original)

    return step


def _intercept_loss(arguments: Arguments, corrections: list[Function]) -> None:
    if arguments.get("collect_non_loss_data"):
        return
    loss_func, forward_step_func = arguments.get("loss_func"), arguments.get("forward_step_func")
    if callable(loss_func):
        arguments["loss_func"] = partial(_call_loss, loss_func, corrections)
    elif callable(forward_step_func):  # up to 0.13 the step gets the loss function from this one
        arguments["forward_step_func"] = partial(_call_forward, forward_step_func, corrections)


def _call_loss(loss_func: Function, corrections: list[Function], *args: Any, **kwargs: Any) -> Any:
    outputs = loss_func(*args, **kwargs)
    if isinstance(outputs, (tuple, list)) and len(outputs) == len(LossOutput._fields):
        outputs = LossOutput(*outputs)
    for correct in corrections:
        outputs = correct(outputs)
    return outputs


def _call_forward(forward: Function, corrections: list[Function], *args: Any, **kwargs: Any) -> Any:
    output, loss_func = forward(*args, **kwargs)
    return output, partial(_call_loss, loss_func, corrections)


_TARGET = Target(
    wrap,
    f"{SCHEDULES}:forward_step_calc_loss(model, output_tensor, loss_func, config)",
    f"{SCHEDULES}:forward_step(forward_step_func, data_iterator, model, num_microbatches)",
    innermost=True,
    runs_in="MegatronModule",
)
