"""One place in a model at which the sampled sequences are copied to the host.

No rank tells another which sequences those are. Every site takes the leading sequences of the first
microbatches by one rule, from lengths that all ranks of a replica know.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron.core import parallel_state

from .guard import looking
from .sample_files import GRADIENTS, PLACES, VALUES
from .tokens import find_places

ENOUGH_TOKENS = 512


class Store:
    """What a chunk's sites share. It holds no module, since tensors' hooks hold it."""

    def __init__(self, config: Any, most_tokens: int) -> None:
        self.config, self.most_tokens = config, most_tokens
        self.packings: list[Any] = []  # one for each microbatch so far
        self.tensors: dict[str, Tensor] = {}
        self.shortest_left_out = 0  # of the sequences that were too long

    def keep(self, name: str, rows: Tensor, tensor: Tensor) -> None:
        """It goes to the host at once, so that the sample takes none of the GPU's memory."""
        self.tensors[name] = tensor.detach()[rows[:, 0], rows[:, 1]].cpu().contiguous()

    @looking
    def keep_gradient(self, name: str, rows: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.keep(name, rows, gradient)


class Site:
    """Its nth call with a graph is that of the nth microbatch, whatever is recomputed."""

    def __init__(self, store: Store, name: str, is_sequence_parallel: bool) -> None:
        self.store, self.name, self.is_sequence_parallel = store, name, is_sequence_parallel
        self.microbatch = -1
        self.sequences = self.tokens = 0  # that have been taken
        self.rows: Tensor | None = None  # this microbatch's indices into [sequence, batch]

    def take(self, tensor: Tensor, keeps_values: bool = True) -> None:
        """The tensor is [sequence, batch, ...]."""
        self.microbatch += 1
        self.rows = None
        if self.microbatch >= len(self.store.packings) or self._has_enough(is_packed=False):
            return
        self.rows, places = self._choose(tensor)
        prefix = f"{self.microbatch}/{self.name}"
        self.store.tensors[f"{prefix}/{PLACES}"] = places
        if keeps_values:
            self.store.keep(f"{prefix}/{VALUES}", self.rows, tensor)
        if tensor.requires_grad:
            self.watch(tensor)

    def watch(self, tensor: Tensor, is_batch_first: bool = False) -> None:
        """For the gradient of this microbatch's tokens."""
        if self.rows is not None:
            name = f"{self.microbatch}/{self.name}/{GRADIENTS}"
            rows = self.rows.flip(1) if is_batch_first else self.rows
            tensor.register_hook(partial(self.store.keep_gradient, name, rows))

    def _has_enough(self, is_packed: bool) -> bool:
        """A packed row gives two documents if they fit, since many bugs spare the first."""
        return self.tokens >= ENOUGH_TOKENS and self.sequences >= 1 + is_packed

    def _choose(self, like: Tensor) -> tuple[Tensor, Tensor]:
        config, packing = self.store.config, self.store.packings[self.microbatch]
        length, batch = like.shape[:2]
        slices = config.tensor_model_parallel_size if self.is_sequence_parallel else 1
        first = length * parallel_state.get_tensor_model_parallel_rank() if slices > 1 else 0
        indices = torch.arange(first, first + length, device=like.device)
        documents, positions = find_places(indices, length * slices, config, packing)
        bounds = getattr(packing, "cu_seqlens_q", None)
        if bounds is None:
            lengths = [length * slices * config.context_parallel_size]
        else:
            lengths = bounds.flatten().diff().tolist()
        taken = torch.zeros(len(lengths), batch, dtype=torch.long)  # each one's length, or 0
        for row in range(batch):
            for document, size in enumerate(lengths):
                taken[document, row] = size if self._accept(size, len(lengths) > 1) else 0
        documents, positions = documents.cpu(), positions.cpu()
        rows = (positions[:, None] < taken[documents]).nonzero()
        places = torch.stack([rows[:, 1], documents[rows[:, 0]], positions[rows[:, 0]]], 1)
        return rows.to(like.device), places

    def _accept(self, size: int, is_packed: bool) -> bool:
        if size <= 0 or self._has_enough(is_packed):
            return False
        if self.tokens + size > self.store.most_tokens:
            self.store.shortest_left_out = min(size, self.store.shortest_left_out or size)
            return False
        self.sequences, self.tokens = self.sequences + 1, self.tokens + size
        return True
