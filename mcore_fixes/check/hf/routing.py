"""Giving a Hugging Face router the experts that Megatron chose, and judging that choice apart.

Rounding sends a few tokens to other experts, and each of those would be far off. So the layer is
run with Megatron's choice, which hides every bug in the choice itself.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

PRODUCTS = ("linear", "matmul", "__matmul__", "addmm", "bmm")


class Choice(NamedTuple):
    """One `topk` of a router: among groups of experts, or at last among experts."""

    scores: Tensor
    k: int

    def find_best(self) -> Tensor:
        best = self.scores.topk(self.k).indices
        return torch.zeros_like(self.scores, dtype=torch.bool).scatter(1, best, True)


class Replay(TorchFunctionMode):
    """Answers the router's `topk`. With an auxiliary loss, its logits get Megatron's gradient."""

    def __init__(self, routes: Tensor, logits_gradient: Tensor | None) -> None:
        super().__init__()
        self.routes, self.logits_gradient = routes, logits_gradient
        self.choices: list[Choice] = []
        self.has_answered = self.has_set_gradient = False
        self._logits: Tensor | None = None  # the latest product that has their shape

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name, (tokens, experts) = getattr(func, "__name__", ""), self.routes.shape
        if name in PRODUCTS and (result.numel(), result.size(-1)) == (tokens * experts, experts):
            self._logits = result
        # A `topk` that has several rows for a token only scores its groups.
        if name != "topk" or self.has_answered or args[0].shape[-2:-1] != (tokens,):
            return result
        scores, chosen = args[0], result[1]
        self.choices.append(Choice(scores.detach().reshape(tokens, -1).double(), chosen.size(-1)))
        if scores.size(-1) != experts:
            return result
        self.has_answered = True
        self._set_gradient()
        recorded = self.routes.byte().topk(chosen.size(-1)).indices.view_as(chosen)
        is_routed = self.routes.sum(1) == chosen.size(-1)  # padding goes to no expert
        chosen = torch.where(is_routed.view(*chosen.shape[:-1], 1), recorded, chosen)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))

    def _set_gradient(self) -> None:
        logits, gradient = self._logits, self.logits_gradient
        if logits is not None and gradient is not None and logits.requires_grad:
            logits.register_hook(lambda own: gradient.to(own).view_as(own))
            self.has_set_gradient = True


def join(of_sequences: list[list[Choice]]) -> list[Choice]:
    return [
        Choice(torch.cat([each.scores for each in same]).cpu(), same[0].k)
        for same in zip(*of_sequences)
    ]


def measure_margins(exact: list[Choice], rounded: list[Choice], least_noise: float) -> Tensor:
    """How clear each token's choice is.

    That is the gap between the last expert, or group, that is chosen and the next, over the rms
    change that rounding makes to such gaps.
    """
    margins = torch.full((len(exact[0].scores),), torch.inf, dtype=torch.float64)
    is_alike = torch.ones_like(margins, dtype=torch.bool)  # in the groups that were chosen
    for choice, other in zip(exact, rounded):
        if choice.k == choice.scores.size(1):
            continue
        values, indices = (each[:, -2:] for each in choice.scores.topk(choice.k + 1))
        gaps, other_gaps = -values.diff()[:, 0], -other.scores.gather(1, indices).diff()[:, 0]
        changes = (gaps - other_gaps)[is_alike & gaps.isfinite()]
        noise = changes.square().mean().sqrt().nan_to_num()
        margins = margins.minimum(gaps / noise.maximum(least_noise * values[:, 0].abs()))
        is_alike &= (choice.find_best() == other.find_best()).all(1)
    return margins
