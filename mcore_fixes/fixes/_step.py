"""One call of the schedule's step, which calls the trainer's loss function and scales the loss."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from ..fix import Function
from ._backends import ProbeGroup
from ._calls import Arguments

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


class Step(NamedTuple):
    function: Function  # upstream's forward_step_calc_loss, or up to 0.13 its forward_step
    arguments: Arguments

    @property
    def config(self) -> TransformerConfig:
        config: TransformerConfig = self.arguments.get("config")
        return config

    def probe(self, loss_output: tuple[object, ...], **settings: object) -> Tensor:
        """Run upstream's function for a model that does nothing, and return the scaled loss."""
        config = copy.copy(self.config)
        vars(config).update(QUIET_SETTINGS, **settings)
        model = SimpleNamespace(
            set_input_tensor=lambda tensor: None,
            model_type=None,
            pg_collection=SimpleNamespace(cp=ProbeGroup(config.context_parallel_size)),
        )

        def loss_func(output: Tensor) -> tuple[object, ...]:
            return loss_output

        replacements = {
            "config": config,
            "model": model,
            "forward_step_func": lambda *args: (loss_output[0], loss_func),
            "loss_func": loss_func,
            "output_tensor": loss_output[0],
            "input_tensor": None,
            "forward_data_store": [],
            "collect_non_loss_data": False,
            "current_microbatch": None,
        }
        given = self.arguments.by_name()
        arguments = {name: replacements.get(name, given[name]) for name in given}
        loss_and_num_tokens: tuple[Tensor, Tensor] = self.function(**arguments)
        loss, _ = loss_and_num_tokens
        return loss
