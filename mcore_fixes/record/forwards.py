"""Observes a model chunk's forward passes: the batch, the loss of each token, and the mean loss.

All of it is summed on the device, and read when the step ends.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from megatron.core.utils import get_attr_wrapped_model

from . import blocks, parameters, sample
from .files import BACKWARD, FORWARD, LOSS
from .guard import looking
from .sketching import hash_integers
from .tokens import WIDTH, Tokens


class Forwards:
    """Of one chunk, in one step that is recorded."""

    def __init__(self, chunk: Module, with_sample: bool = False) -> None:
        self.entries: dict[str, Tensor] = {}  # each is a sum and its weight
        self.micro_batch_size: int | None = None
        self.autocast: torch.dtype | None = None
        self.buffers = parameters.copy_buffers(chunk)
        self.sums = blocks.Sums()
        self.why_no_blocks = blocks.explain_why_not(chunk.config)
        self._removers = [] if self.why_no_blocks else blocks.watch(chunk, self.sums)
        self.sample = sample.begin(chunk) if with_sample and not self.why_no_blocks else None

    def end(self) -> None:
        if self.sample:
            self.sample.end()
        while self._removers:
            self._removers.pop()()

    def add_call(
        self, chunk: Module, args: Sequence[Any], kwargs: dict[str, Any], output: Any
    ) -> None:
        """A sum of hashes does not depend on how ranks and microbatches divide the tokens."""
        if torch.is_autocast_enabled():
            self.autocast = torch.get_autocast_gpu_dtype()
        ids: Any = args[0] if args else kwargs.get("input_ids")
        labels: Any = kwargs.get("labels")
        packing = kwargs.get("packed_seq_params")
        if _is_batch(ids) and _has(chunk, "pre_process"):
            self.micro_batch_size = len(ids)
            self._add_hashes("tokens", ids)
            tokens = Tokens(ids.T, chunk.config, packing, is_sequence_parallel=False)
            self._add_hashes("tokens in order", _pair_with_positions(ids, tokens))
        if _is_batch(labels) and _has(chunk, "post_process"):
            self.micro_batch_size = len(labels)
            self._add_hashes("labels", labels)
            if isinstance(output, Tensor) and output.shape == labels.shape and output.requires_grad:
                tokens = Tokens(labels.T, chunk.config, packing, is_sequence_parallel=False)
                losses, pairs = output.T.float().flatten(), _pair_with_positions(labels, tokens)
                output.register_hook(partial(self._add_losses, tokens, losses.log1p(), pairs))

    @looking
    def _add_losses(self, tokens: Tokens, logs: Tensor, labels: Tensor, gradient: Tensor) -> None:
        """The gradient of a token's loss is its weight, which is 0 outside the loss mask.

        A loss is sketched as a vector that turns and grows with its logarithm.
        """
        weights = gradient.T.float().flatten()
        counts = weights != 0
        self._add_hashes("counted labels", labels, counts)
        self.sums.order[LOSS] = None
        of_losses = torch.stack([logs.cos(), logs.sin()], 1) * logs.exp()[:, None]
        of_losses = torch.nn.functional.pad(of_losses, (0, WIDTH - 2))
        self.sums.add(LOSS, FORWARD, tokens.sketch(of_losses, counts))
        channels = torch.arange(WIDTH, device=labels.device)
        of_weights = (hash_integers(labels)[:, None] >> channels & 1) * 2 - 1
        of_weights = of_weights * weights[:, None]
        self.sums.add(LOSS, BACKWARD, tokens.sketch(of_weights, counts, unit=of_weights))

    def add_loss(self, loss: Tensor, tokens: Tensor, is_per_token: bool, microbatches: int) -> None:
        """The schedule has divided the loss by the microbatches, unless it is per token."""
        loss = loss.double().reshape(())
        weight = (
            tokens.to(loss).reshape(()) if is_per_token else loss.new_full((), 1 / microbatches)
        )
        self._add("loss", loss, weight)

    def _add_hashes(self, name: str, ids: Tensor, counts: Tensor | None = None) -> None:
        counts = torch.ones_like(ids, dtype=torch.bool) if counts is None else counts
        self._add(f"batch.{name}", (hash_integers(ids.long()) * counts).sum(), counts.sum())

    def _add(self, name: str, total: Tensor, weight: Tensor) -> None:
        self.entries[name] = torch.stack([total, weight]) + self.entries.get(name, 0)


def _pair_with_positions(ids: Tensor, tokens: Tokens) -> Tensor:
    return hash_integers(ids.T.long().flatten()) + tokens.hashes


def _is_batch(ids: Any) -> bool:
    return isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point()


def _has(chunk: Module, stage: str) -> bool:
    try:
        return bool(get_attr_wrapped_model(chunk, stage))
    except RuntimeError:  # a model that knows nothing of pipelines
        return True
