"""Three steps on one rank, through Megatron's schedule, and a record of each."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor

from mcore_fixes.engine import registry
from mcore_fixes.engine.registry import Topic
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from . import resuming, weights
from .building import build
from .case import Case
from .compare import Record, Step, Values

STEPS = 3


def batches(case: Case, step: int) -> Iterator[tuple[Tensor, ...]]:
    """This rank's part of a global batch that depends on no layout."""
    replicas, count = case.data_parallel_size, case.num_microbatches
    shape = count, replicas, case.micro_batch_size, case.seq_length
    generator = torch.Generator().manual_seed(step)
    tokens, labels = torch.randint(case.vocab_size, (2, *shape), generator=generator)
    mask = torch.rand(shape, generator=generator) < (0.7 if case.uneven_masks else 2)
    if case.empty_masks:
        in_order = mask.flatten(0, 1)
        in_order[0] = in_order[1, :, shape[-1] // 4 : -shape[-1] // 4] = False
    group = parallel_state.get_context_parallel_group()
    # A context-parallel rank has one chunk from each end of the sequence.
    chunks = torch.arange(case.seq_length).cuda().view(2 * group.size(), -1)
    own = chunks[[group.rank(), -1 - group.rank()]].flatten()
    for index in range(count):
        mine = (
            t[index, parallel_state.get_data_parallel_rank()].cuda() for t in (tokens, labels, mask)
        )
        yield (*(each[:, own].contiguous() for each in mine), own.repeat(shape[2], 1))


def forward(data: Iterator[tuple[Tensor, ...]], model: DistributedDataParallel) -> object:
    tokens, labels, mask, positions = next(data)

    def loss(losses: Tensor) -> object:
        total, count = (losses.float() * mask).sum(), mask.sum().int()
        return total, count, (total.item(), count.item())

    future = torch.ones(1, 1, *[tokens.size(1)] * 2, device=tokens.device).triu(1).bool()
    return model(tokens, positions, future, labels=labels, loss_mask=mask.float()), loss


def forward_and_backward(
    case: Case, models: list[DistributedDataParallel], optimizer: MegatronOptimizer, step: int
) -> list[tuple[float, int]]:
    """Returns the summed loss and the number of tokens of each microbatch."""
    for model in models:
        model.zero_grad_buffer()
    optimizer.zero_grad()
    return get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[batches(case, step) for _ in models],
        model=models,
        num_microbatches=case.num_microbatches,
        seq_length=case.seq_length,
        micro_batch_size=case.micro_batch_size,
    )


def _values(piece: weights.Piece, tensor: Tensor, valid: range | None = None) -> Values:
    own = (
        slice(None) if valid is None else (valid.start <= piece.local) & (piece.local < valid.stop)
    )
    values = tensor.detach().flatten().cpu()[piece.local[own]]
    return Values(piece.key, piece.in_whole[own].numpy(), values.double().numpy())


def _reduced_range(optimizer: MegatronOptimizer, parameter: Tensor) -> range | None:
    """The distributed optimizer reduces only a rank's own range of each gradient."""
    parts = [each for each in optimizer.chained_optimizers if hasattr(each, "model_param_gbuf_map")]
    for part in parts:
        if parameter in part.model_param_gbuf_map:
            own = part._get_model_param_range_map(parameter)["param"]
            return range(own.start, own.end)
    return range(0) if parts else None


def train(case: Case, folder: str) -> Record:
    models, optimizer = build(case)
    steps = []
    for step in range(STEPS):
        if step == case.resume_after:
            resuming.save(case, models, optimizer, folder)
            case = case.after_resuming()
            parallel_state.destroy_model_parallel()
            models, optimizer = build(case)
            # torch's Adam has no state to load into until it has taken a step.
            forward_and_backward(case, models, optimizer, STEPS)
            optimizer.step()
            resuming.load(case, models, optimizer, folder)
        pieces = [piece for model in models for piece in weights.pieces_of(weights.bare(model))]
        losses = forward_and_backward(case, models, optimizer, step)
        gradients = [
            _values(piece, piece.tensor.main_grad, _reduced_range(optimizer, piece.tensor))
            for piece in pieces
            if piece.tensor.requires_grad
        ]
        _, norm, _ = optimizer.step()
        if case.config.get("overlap_param_gather"):
            for model in models:
                model.start_param_sync(force_sync=True)
        updated = [_values(piece, piece.tensor) for piece in pieces]
        counted = losses if parallel_state.get_tensor_model_parallel_rank() == 0 else []
        steps.append(Step(counted, gradients, float(norm), updated))
    records = registry.records.values()
    left_alone = [r.fix.id for r in records if any(n.topic is Topic.LEFT_ALONE for n in r.notes)]
    return Record(steps, [record.fix.id for record in records if record.hits], left_alone)
