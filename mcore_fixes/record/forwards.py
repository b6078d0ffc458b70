"""What a model chunk's forward passes show: the batch, the routing and the loss.

All of it is summed on the device, and read when the step ends.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from megatron.core.utils import get_attr_wrapped_model

from .sketching import hash_integers


@dataclass
class Forwards:
    """Of one chunk, since its last optimizer step."""

    is_wanted: bool = True  # False once its last step has been recorded
    hashes: dict[str, Tensor] = field(default_factory=dict)  # of "tokens" and "labels"
    micro_batch_size: int | None = None
    autocast: torch.dtype | None = None
    # By the router's weight: the tokens of each expert.
    routing: dict[Tensor, Tensor] = field(default_factory=dict)
    loss: Tensor | None = None  # a sum and its weight

    def add_batch(self, chunk: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A sum of hashes does not depend on how ranks and microbatches divide the tokens."""
        tokens = args[0] if args else kwargs.get("input_ids")
        for name, ids, stage in [
            ("tokens", tokens, "pre_process"),
            ("labels", kwargs.get("labels"), "post_process"),
        ]:
            if isinstance(ids, Tensor) and not ids.is_floating_point() and _has(chunk, stage):
                hashes = hash_integers(ids.long(), seed=0)
                total = torch.stack([hashes.sum(), torch.ones_like(hashes).sum()])
                self.hashes[name] = total + self.hashes.get(name, 0)
                self.micro_batch_size = len(ids)
        if torch.is_autocast_enabled():
            self.autocast = torch.get_autocast_gpu_dtype()

    def add_routing(self, router: Module, routing_map: Tensor) -> None:
        config: Any = router.config
        tp_group: Any = router.tp_group
        is_duplicate = not config.sequence_parallel and tp_group.rank() > 0
        if routing_map.dtype == torch.bool and not is_duplicate:
            weight = router.get_parameter("weight")
            self.routing[weight] = routing_map.sum(0) + self.routing.get(weight, 0)

    def add_loss(self, loss: Tensor, tokens: Tensor, is_per_token: bool, microbatches: int) -> None:
        """The schedule has divided the loss by the microbatches, unless it is per token."""
        loss = loss.detach().double().reshape(())
        weight = (
            tokens.to(loss).reshape(()) if is_per_token else loss.new_full((), 1 / microbatches)
        )
        self.loss = torch.stack([loss, weight]) + (0 if self.loss is None else self.loss)


def _has(chunk: Module, stage: str) -> bool:
    try:
        return bool(get_attr_wrapped_model(chunk, stage))
    except RuntimeError:  # a model that knows nothing of pipelines
        return True


def add_up(pairs: Iterable[Tensor | None]) -> list[Any]:
    present = [pair for pair in pairs if pair is not None]
    return torch.stack(present).sum(0).tolist() if present else [0, 0]
