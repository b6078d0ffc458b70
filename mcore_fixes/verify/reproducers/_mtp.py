"""The gradient of multi-token prediction's loss, wherever the release computes that loss."""

from __future__ import annotations

import importlib
from types import SimpleNamespace
from typing import Any

import torch

from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel

from ... import projects
from . import Absent
from ._common import on_device, parameters_of

NAME = "megatron.core.transformer.multi_token_prediction"


def module(rolling_by: str) -> Any:
    """If the release's `roll_tensor` has that parameter."""
    found = importlib.import_module(NAME) if projects.has_module(NAME) else None
    if found is None or rolling_by not in parameters_of(found.roll_tensor, "roll_tensor"):
        raise Absent(f"this release's multi-token prediction takes no {rolling_by}")
    return found


def gradient(config: Any, values: list[int], mask: list[int]) -> Any:
    """Of a weight that multiplies the values to give the head's loss at each place."""
    mtp, weight = module("cp_group"), on_device(1).requires_grad_()
    vars(config).update(mtp_num_layers=1, mtp_loss_scaling_factor=1)
    given = {
        "hidden_states": weight * on_device([0] * len(values) + values).view(-1, 1, 1),
        "labels": torch.zeros_like(on_device([mask])).long(),
        "loss_mask": on_device([mask]),
        "output_layer": lambda hidden, **unused: (hidden, None),
        "compute_language_model_loss": lambda labels, logits: 1 * logits.view(1, -1),
        "config": config,
        "cp_group": parallel_state.get_context_parallel_group(),
    }
    function = getattr(mtp, "process_mtp_loss", None) or GPTModel._postprocess
    name = "process_mtp_loss" if hasattr(mtp, "process_mtp_loss") else "_postprocess"
    parameters = parameters_of(function, name).values()
    model = SimpleNamespace(**given, post_process=True, mtp_process=True, training=False)
    model.share_embeddings_and_output_weights = False
    wanted = [p.name for p in parameters if p.name in given or p.default is p.empty]
    this = [model] if wanted[0] == "self" else []
    function(*this, **{name: given.get(name) for name in wanted[len(this) :]}).sum().backward()
    return weight.grad
