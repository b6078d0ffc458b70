"""A case's steps on one rank, through Megatron's schedule."""

from __future__ import annotations

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from mcore_fixes.engine import hooks, registry, settings
from mcore_fixes.engine.registry import Mode, Topic
from mcore_fixes.record import wrappers
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func

from . import resuming, text, weights
from .building import build
from .case import Case
from .planted import bugs

STEPS = 2  # and as many again after a checkpoint
BRIEF_STEPS, BRIEF_RATE = 150, 3e-3
PLANTED_IN = "layers.0.self_attention.linear_proj.weight"


class Outcome(NamedTuple):
    weights: str  # a digest
    hits: list[str]
    left_alone: list[str]


def start_recording(folder: Path, steps: str) -> None:
    """As the variables would have done, had they been set when the plugin was imported."""
    if not settings.is_set(settings.RECORD):
        hooks.install([], wrappers.TARGETS)
    os.environ.update({settings.RECORD: str(folder), settings.RECORD_STEPS: steps})


def batches(case: Case, step: int) -> Iterator[tuple[Tensor, ...]]:
    """This rank's part of a global batch that depends on no layout."""
    replicas, count = case.data_parallel_size, case.num_microbatches
    shape = count, replicas, case.micro_batch_size, case.seq_length
    generator = torch.Generator().manual_seed(1000 * case.seed + step)
    tokens, labels = torch.randint(case.vocab_size, (2, *shape), generator=generator)
    if case.is_pretrained or case.trained_in:
        tokens, labels = text.draw(case, shape, generator)
    if case.has_shared_prompt:
        for each in (tokens, labels):
            each[..., : shape[-1] // 2] = each[0, 0, 0, : shape[-1] // 2].clone()
    mask = torch.rand(shape, generator=generator) < (0.7 if case.uneven_masks else 2)
    if case.padding:
        token, length = case.padding
        tokens[..., -length:], labels[..., -length:], mask[..., -length:] = token, token, False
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


def forward(
    case: Case, data: Iterator[tuple[Tensor, ...]], model: DistributedDataParallel
) -> object:
    tokens, labels, mask, positions = next(data)
    length = tokens.size(1)

    def loss(losses: Tensor) -> object:
        total, count = (losses.float() * mask).sum(), mask.sum().int()
        return total, count, (total.item(), count.item())

    inputs = {"labels": labels, "loss_mask": mask.float()}
    if case.has_padding_mask and case.padding:
        inputs["padding_mask"] = positions >= case.seq_length - case.padding[1]
        chunk: Any = weights.bare(model)
        if chunk.config.sequence_parallel and not chunk.pre_process:  # which cuts it by itself
            group = parallel_state.get_tensor_model_parallel_group()
            inputs["padding_mask"] = inputs["padding_mask"].chunk(group.size(), 1)[group.rank()]
    if case.is_packed:  # two documents of unequal lengths
        bounds = torch.tensor([0, length // 4 + 1, length], dtype=torch.int32).cuda()
        packing = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=length, max_seqlen_kv=length)
        return model(tokens, positions, None, packed_seq_params=packing, **inputs), loss
    future = torch.ones(1, 1, length, length, device=tokens.device).triu(1).bool()
    return model(tokens, positions, future, **inputs), loss


def forward_and_backward(
    case: Case, models: list[DistributedDataParallel], optimizer: MegatronOptimizer, step: int
) -> list[tuple[float, int]]:
    """Returns the summed loss and the number of tokens of each microbatch."""
    for model in models:
        model.zero_grad_buffer()
    optimizer.zero_grad()
    return get_forward_backward_func()(
        forward_step_func=partial(forward, case),
        data_iterator=[batches(case, step) for _ in models],
        model=models,
        num_microbatches=case.num_microbatches,
        seq_length=case.seq_length,
        micro_batch_size=case.micro_batch_size,
    )


def train(case: Case, checkpoint: str = "", is_resumed: bool = False) -> Outcome:
    records = registry.records.values()
    for record in records:
        if record.fix.id in case.fixes_off:
            record.mode = Mode.DISABLE
    models, optimizer = build(case)
    if case.bug:
        bugs.plant(case.bug, models[0], optimizer)
    if is_resumed:
        if isinstance(optimizer.chained_optimizers[0].optimizer, torch.optim.Adam):
            _take_step(case, models, optimizer, 0)  # or it would have no state to load into
        resuming.load(case, models, optimizer, checkpoint)
    for step in range(STEPS if is_resumed else 0, 2 * STEPS if case.resumes else STEPS):
        if step == STEPS and not is_resumed:
            resuming.save(case, models, optimizer, checkpoint)
        _take_step(case, models, optimizer, step)

    digest = hashlib.sha256()
    for parameter in (each for model in models for each in model.parameters()):
        local = getattr(parameter, "_local_tensor", parameter)  # under FSDP
        if local.untyped_storage().size():
            digest.update(local.detach().cpu().view(torch.uint8).numpy())
    return Outcome(
        digest.hexdigest(),
        hits=[record.fix.id for record in records if record.hits],
        left_alone=[r.fix.id for r in records if any(n.topic is Topic.SKIPPED for n in r.notes)],
    )


def train_briefly(case: Case) -> None:
    """On one rank, from Megatron's own initial weights, into the file `trained_in`."""
    torch.manual_seed(case.seed)
    models, optimizer = build(case)
    for step in range(BRIEF_STEPS):
        for group in optimizer.param_groups:
            group["lr"] = BRIEF_RATE * min(step / 30, 1)
        _take_step(case, models, optimizer, STEPS + step)
    text.save(weights.bare(models[0]), case.trained_in)


def _take_step(
    case: Case, models: list[DistributedDataParallel], optimizer: MegatronOptimizer, step: int
) -> None:
    forward_and_backward(case, models, optimizer, step)
    if case.planted_scale:
        for name, parameter in models[0].named_parameters():
            if name.endswith(PLANTED_IN) and parallel_state.get_pipeline_model_parallel_rank() == 0:
                parameter.main_grad.mul_(case.planted_scale)
    optimizer.step()
    if case.config.get("overlap_param_gather") and not case.fsdp:
        for model in models:
            model.start_param_sync(force_sync=True)
