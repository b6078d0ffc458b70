"""Weights the tokens of Transformer Engine's loss as Megatron does: after a transpose."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from ....standins import transformer_engine as te_on_cpu
from .. import Unchecked
from .._common import on_device, plain

RANKS = 1
RIGHT = [1, 2, 3, 4, 5, 6]


def load(project: str) -> Callable[[Tensor, Tensor], Tensor]:
    if te_on_cpu.unusable:
        raise Unchecked(te_on_cpu.unusable)
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    if not torch.cuda.is_available():
        try:
            parallel_cross_entropy(on_device([[[0, 0]]]), on_device([[0]]).long())
        except Exception as error:
            raise Unchecked("This Triton cannot interpret the loss on a CPU.") from error
    return parallel_cross_entropy


def run(cross_entropy: Callable[[Tensor, Tensor], Tensor]) -> object:
    logits = on_device(0).repeat(3, 2, 2).requires_grad_()
    loss = cross_entropy(logits.clone(), on_device(0).repeat(3, 2).long())
    (loss.t().contiguous() * on_device(RIGHT).view(2, 3)).sum().backward()
    assert logits.grad is not None
    return plain(2 * logits.grad[:, :, 1].t().flatten())  # the other word's probability is a half
