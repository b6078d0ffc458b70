"""The gradient of multi-token prediction's loss, wherever the release computes that loss."""

from __future__ import annotations

import importlib
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from ... import projects
from ...fix import Function
from . import Absent
from ._common import on_device, parameters_of

NAME = "megatron.core.transformer.multi_token_prediction"


def load_module(rolling_by: str) -> ModuleType:
    """Raises Absent unless the release's `roll_tensor` has the parameter `rolling_by`."""
    found = importlib.import_module(NAME) if projects.has_module(NAME) else None
    if found is None or rolling_by not in parameters_of(found.roll_tensor, "roll_tensor"):
        raise Absent(f"This release's multi-token prediction takes no {rolling_by}.")
    return found


def gradient(config: TransformerConfig, values: list[int], loss_mask: list[int]) -> Tensor:
    """The gradient of a weight, where the MTP head's loss for each token is weight * value."""
    mtp = load_module("cp_group")
    weight = on_device(1).requires_grad_()
    vars(config).update(mtp_num_layers=1, mtp_loss_scaling_factor=1)
    available = {
        # The main model's hidden states come first, and then the head's.
        "hidden_states": weight * on_device([0] * len(values) + values).view(-1, 1, 1),
        "labels": torch.zeros_like(on_device([loss_mask])).long(),
        "loss_mask": on_device([loss_mask]),
        "output_layer": lambda hidden, **unused: (hidden, None),
        "compute_language_model_loss": lambda labels, logits: logits.view(1, -1).clone(),
        "config": config,
        "cp_group": parallel_state.get_context_parallel_group(),
    }
    if hasattr(mtp, "process_mtp_loss"):
        output = mtp.process_mtp_loss(
            **_choose_arguments(mtp.process_mtp_loss, "process_mtp_loss", available)
        )
    else:
        model = SimpleNamespace(
            **available,
            post_process=True,
            mtp_process=True,
            training=False,
            share_embeddings_and_output_weights=False,
        )
        arguments = _choose_arguments(GPTModel._postprocess, "_postprocess", available)
        output = GPTModel._postprocess(model, **arguments)
    output.sum().backward()
    assert weight.grad is not None
    return weight.grad


def _choose_arguments(
    function: Function, name: str, available: dict[str, object]
) -> dict[str, object]:
    """Those that this release's function takes, and None for any other that it requires."""
    return {
        parameter.name: available.get(parameter.name)
        for parameter in parameters_of(function, name).values()
        if parameter.name != "self"
        and (parameter.name in available or parameter.default is parameter.empty)
    }
