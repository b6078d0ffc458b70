"""Multi-token prediction's loss, and a dry run of it that shows what the installed code does."""

from __future__ import annotations

import inspect
from types import FunctionType, SimpleNamespace
from typing import Any

from ...engine import layers
from ...fix import Function

MTP = "megatron.core.transformer.multi_token_prediction"


class _Group:
    is_asked = False

    def __getattr__(self, name: str) -> Any:
        self.is_asked = True
        return lambda: 1


def dry_run(function: Function, mask: float) -> tuple[Any, bool]:
    """One token through `process_mtp_loss` or `GPTModel._postprocess`, with rolls that do nothing.

    Returns the gradient of its loss, and whether the code asked the CP group anything.
    """
    import torch

    own = next(
        held.value
        for held in layers.find_by_name(function, function.__name__)
        if "roll_tensor" in held.value.__globals__ and not layers.is_our_wrapper(held.value)
    )
    seen, group = [], _Group()

    def attach(hidden: Any, loss: Any) -> Any:
        seen.append(loss)
        return hidden

    fakes = {
        "roll_tensor": lambda tensor, *args, **kwargs: (tensor, tensor.sum()),
        "MTPLossAutoScaler": SimpleNamespace(apply=attach),
    }
    copy = FunctionType(
        own.__code__, {**own.__globals__, **fakes}, None, own.__defaults__, own.__closure__
    )
    copy.__kwdefaults__ = own.__kwdefaults__
    config = SimpleNamespace(mtp_num_layers=1, mtp_loss_scaling_factor=1, mtp_detach_heads=False)
    vars(config).update(calculate_per_token_loss=False, attention_cp_layout="zigzag")
    with torch.enable_grad():
        loss = torch.ones(1, 1, device="cpu", requires_grad=True)
        given = {
            "hidden_states": torch.ones(2, 1, 1, device="cpu"),
            "labels": torch.zeros(1, 1, device="cpu"),
            "loss_mask": torch.full((1, 1), mask, device="cpu"),
            "output_layer": lambda x, **kwargs: (x, None),
            "compute_language_model_loss": lambda *args, **kwargs: loss,
            "config": config,
            "cp_group": group,
        }
        given["self"] = SimpleNamespace(**given, post_process=True, mtp_process=True)
        vars(given["self"]).update(training=False, share_embeddings_and_output_weights=False)
        parameters = inspect.signature(own).parameters.values()
        try:
            copy(
                **{
                    p.name: given.get(p.name)
                    for p in parameters
                    if p.name in given or p.default is p.empty
                }
            )
        except Exception:
            if not group.is_asked:
                raise
        return seen and torch.autograd.grad(seen[0].sum(), loss)[0], group.is_asked
