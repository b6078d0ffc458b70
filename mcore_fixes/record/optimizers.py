"""What we read from Megatron's optimizers."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer


class Owned(NamedTuple):
    """The part of a flattened parameter that this rank's optimizer steps."""

    start: int
    end: int
    main_weights: Tensor | None  # None if only the optimizer's state has them
    first_rank: int  # of those that share the parameter between them


def list_parts(optimizer: MegatronOptimizer) -> Iterator[Any]:
    """The optimizers of a chain that have parameters on this rank."""
    if hasattr(optimizer, "chained_optimizers"):
        for each in optimizer.chained_optimizers:
            yield from list_parts(each)
    elif getattr(optimizer, "optimizer", None) is not None:
        yield optimizer


def find_owned(optimizer: MegatronOptimizer) -> dict[Tensor, Owned]:
    """By the model's parameter."""
    owned = {}
    for part in list_parts(optimizer):
        if hasattr(part, "model_param_gbuf_map"):
            first_rank = torch.distributed.get_global_rank(part.data_parallel_group, 0)
            parameters = chain(*part.model_fp32_groups, *part.model_float16_groups)
            mains = chain(*part.shard_fp32_groups, *part.shard_fp32_from_float16_groups)
            shards = chain(*part.shard_fp32_groups, *part.shard_float16_groups)
            # The precision-aware optimizer has no main shards, but an offloaded one has copies.
            offloaded = getattr(part.optimizer, "param_to_inner_param", {})
            for parameter, main, shard in zip(parameters, mains, shards):
                main = offloaded.get(shard) if main is None else main
                own = part._get_model_param_range_map(parameter)["param"]
                owned[parameter] = Owned(own.start, own.end, main, first_rank)
            continue
        mains_of_16_bits = chain(*getattr(part, "fp32_from_float16_groups", ()))
        in_model = dict(zip(mains_of_16_bits, chain(*getattr(part, "float16_groups", ()))))
        for main in part.get_parameters():
            whole = Owned(0, main.numel(), main, torch.distributed.get_rank())
            owned[in_model.get(main, main)] = whole
    return owned


def count_steps(optimizer: MegatronOptimizer) -> int:
    """Adam's count, which a checkpoint restores. FusedAdam keeps it by group, torch by tensor."""
    counts = [0]
    for part in list_parts(optimizer):
        for group in part.optimizer.param_groups:
            counts.append(int(group.get("step", 0)))
        for state in list(part.optimizer.state.values())[:1]:
            counts.append(int(state.get("step", 0)))
    return max(counts)


def read_learning_rate(optimizer: MegatronOptimizer) -> float | None:
    groups = [group for part in list_parts(optimizer) for group in part.optimizer.param_groups]
    return max((float(group["lr"]) for group in groups if group["params"]), default=None)


def read_loss_scale(optimizer: MegatronOptimizer) -> float | None:
    """None without a loss scaler, as in bf16."""
    for part in list_parts(optimizer):
        if getattr(part, "grad_scaler", None) is not None:
            return float(part.get_loss_scale())
    return None
