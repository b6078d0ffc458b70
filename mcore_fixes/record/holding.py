"""An adapter for each way of holding parameters: which of their values this rank has, and where."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .optimizers import list_parts

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer


class Part(NamedTuple):
    """Consecutive values of a flattened parameter."""

    values: Tensor
    start: int
    first_rank: int  # of the ranks whose parts together make one copy


class Held(NamedTuple):
    """Each is None if this rank does not have it, or if it cannot be read."""

    weights: Part | None
    gradient: Part | None = None
    main_weights: Part | None = None


def find_stepped(optimizer: MegatronOptimizer) -> dict[Tensor, Held]:
    """By the model's parameter, for those that this rank's optimizer steps."""
    found = {}
    for part in list_parts(optimizer):
        is_distributed = hasattr(part, "model_param_gbuf_map")
        own = _under_distributed_optimizer(part) if is_distributed else _under_plain_optimizer(part)
        if getattr(part, "_state_offloader", None):  # whose copy may still be in flight
            own = {parameter: held._replace(main_weights=None) for parameter, held in own.items()}
        found.update(own)
    return found


def hold_unstepped(tensor: Tensor) -> Held:
    return Held(_find_own_part(tensor, tensor))


def list_fsdp_parameters(chunk: Module) -> dict[str, Tensor]:
    """Between steps, a model under Megatron-FSDP may hold other tensors than its optimizer."""
    buffer = getattr(chunk, "param_and_grad_buffer", None)
    return dict(getattr(buffer, "optimizer_named_parameters", ()))


def _under_plain_optimizer(part: Any) -> dict[Tensor, Held]:
    """DDP without the distributed optimizer, and both kinds of FSDP."""
    mains_of_16_bits = chain(*getattr(part, "fp32_from_float16_groups", ()))
    in_model = dict(zip(mains_of_16_bits, chain(*getattr(part, "float16_groups", ()))))
    found = {}
    for main in part.get_parameters():
        parameter = in_model.get(main, main)
        tensors = parameter, _get_gradient(parameter), main
        found[parameter] = Held(*(_find_own_part(each, parameter) for each in tensors))
    return found


def _under_distributed_optimizer(part: Any) -> dict[Tensor, Held]:
    first_rank = torch.distributed.get_global_rank(part.data_parallel_group, 0)
    parameters = chain(*part.model_fp32_groups, *part.model_float16_groups)
    mains = chain(*part.shard_fp32_groups, *part.shard_fp32_from_float16_groups)
    shards = chain(*part.shard_fp32_groups, *part.shard_float16_groups)
    # The precision-aware optimizer has no main shards, but an offloaded one has copies.
    offloaded = getattr(part.optimizer, "param_to_inner_param", {})
    found = {}
    for parameter, main, shard in zip(parameters, mains, shards):
        main = offloaded.get(shard) if main is None else main
        own = part._get_model_param_range_map(parameter)["param"]
        gradient = parameter.main_grad
        if own.size < gradient.numel():
            gradient = gradient.view(-1)[own.start : own.end]
        found[parameter] = Held(
            _find_own_part(parameter, parameter),
            Part(gradient, own.start, first_rank),
            None if main is None else Part(main, own.start, first_rank),
        )
    return found


def _get_gradient(parameter: Any) -> Tensor:
    """Zeros if autograd has left none."""
    for name in ("main_grad", "decoupled_grad", "grad"):
        gradient: Tensor | None = getattr(parameter, name, None)
        if gradient is not None:
            return gradient
    local: Tensor = getattr(parameter, "_local_tensor", parameter)
    return local.new_zeros(()).expand(local.shape)


def _find_own_part(tensor: Tensor, parameter: Any) -> Part | None:
    """`tensor` is the parameter, or is sharded like it."""
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) not in (Tensor, torch.nn.Parameter):  # quantized; reading it would copy it all
        return None
    if not hasattr(parameter, "device_mesh"):
        return Part(local, 0, torch.distributed.get_rank())
    mesh = parameter.device_mesh
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    is_split = [not p.is_replicate() and n != "tp" for p, n in zip(parameter.placements, names)]
    first = tuple(0 if split else own for split, own in zip(is_split, mesh.get_coordinate()))
    start = _find_start(parameter) if any(is_split) and local.numel() else 0
    return Part(local, start, int(mesh.mesh[first]))


def _find_start(parameter: Any) -> int:
    if hasattr(parameter, "megatron_fsdp_slice"):
        return int(parameter.megatron_fsdp_slice.start)
    [chunk] = parameter.__create_chunk_list__()  # FSDP2 gives each rank some of the rows
    return int(chunk.offsets[0] * parameter.shape[1:].numel())
