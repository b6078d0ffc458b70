"""What whole training steps need beyond `cuda`: more of CUDA, and what gloo lacks."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..fix import Function
from . import cuda as cuda_on_cpu


@functools.lru_cache(maxsize=None)  # once is enough
def install() -> None:
    cuda_on_cpu.install()
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = lambda seed: None

    c10d = dist.distributed_c10d
    dist.isend = c10d.isend = _detached(dist.isend)
    dist.all_reduce = _with_average(dist.all_reduce)
    dist.reduce_scatter_tensor = _scattering_the_average(dist.reduce_scatter_tensor)
    dist.all_to_all_single = _with_lists(dist.all_to_all_single)
    dist.all_gather, dist.reduce_scatter = _unequal_all_gather(dist.all_gather), _reduce_scatter


def _detached(isend: Function) -> Function:
    """Megatron frees a sent output's memory while gloo still reads it."""

    @functools.wraps(isend)
    def send(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return isend(tensor.detach(), *args, **kwargs)

    return send


def _with_average(all_reduce: Function) -> Function:
    def averaging(
        tensor: Tensor,
        op: object = dist.ReduceOp.SUM,
        group: dist.ProcessGroup | None = None,
        **kwargs: Any,
    ) -> Any:
        if op == dist.ReduceOp.AVG:
            tensor, op = tensor.div_(dist.get_world_size(group)), dist.ReduceOp.SUM
        return all_reduce(tensor, op, group, **kwargs)

    return averaging


def _scattering_the_average(reduce_scatter: Function) -> Function:
    """Asked for the average, gloo's gives the sum."""

    def averaging(
        output: Tensor,
        input: Tensor,
        op: object = dist.ReduceOp.SUM,
        group: dist.ProcessGroup | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if op == dist.ReduceOp.AVG:
            input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
        return reduce_scatter(output, input, op, group, *args, **kwargs)

    return averaging


def _with_lists(all_to_all: Function) -> Function:
    def exchange(*args: Any, **kwargs: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if kwargs.get(name) is not None:
                kwargs[name] = [int(size) for size in kwargs[name]]
        return all_to_all(*args, **kwargs)

    return exchange


def _unequal_all_gather(all_gather: Function) -> Function:
    def gather(
        outputs: list[Tensor], tensor: Tensor, group: dist.ProcessGroup | None = None, **kwargs: Any
    ) -> Any:
        if len({output.shape for output in outputs}) == 1:
            return all_gather(outputs, tensor, group, **kwargs)
        outputs[dist.get_rank(group)].data.copy_(tensor)
        for source, output in zip(dist.get_process_group_ranks(group), outputs):
            dist.broadcast(output.data, source, group)
        return None

    return gather


def _reduce_scatter(
    output: Tensor, inputs: list[Tensor], group: dist.ProcessGroup | None = None
) -> None:
    """Unlike gloo's, it takes pieces of unequal sizes."""
    whole = torch.cat(inputs).detach()
    dist.all_reduce(whole, group=group)
    output.data.copy_(whole.split([len(each) for each in inputs])[dist.get_rank(group)])
