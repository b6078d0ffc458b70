"""What the oracle puts into Megatron's model: stand-ins for kernels, and a trainer's changes."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from .case import Case


def norm(
    cls: type, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **unused: object
) -> torch.nn.Module:
    """For apex's, without which the local spec refuses sequence parallelism."""
    kind = torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm
    layer = kind(hidden_size, eps)
    for parameter in layer.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return layer


def do_without_fla() -> None:
    """In deterministic mode GatedDeltaNet is plain torch, but for one of fla's Triton kernels."""

    def l2norm(x: Tensor, dim: int = -1, eps: float = 1e-6) -> Tensor:
        return (x.float() * (x.float().square().sum(dim, keepdim=True) + eps).rsqrt()).to(x.dtype)

    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core.ssm.gated_delta_net"):
            vars(module).update(HAVE_FLA=True, l2norm=l2norm)


def multiply_in_fp32() -> None:
    """As a GPU does with 16 bits. A CPU without instructions for them takes 40 times as long."""
    matmul = torch.matmul

    def widened(first: Tensor, second: Tensor, **options: Any) -> Tensor:
        if first.dtype != torch.bfloat16 or options:
            return matmul(first, second, **options)
        return matmul(first.float(), second.float()).bfloat16()

    torch.matmul = torch.Tensor.matmul = torch.Tensor.__matmul__ = widened


def put_meshes_on_the_cpu() -> None:
    """For both kinds of FSDP."""
    from_group = DeviceMesh.from_group

    def on_the_cpu(group: Any, device_type: str, *args: Any, **kwargs: Any) -> DeviceMesh:
        return from_group(group, "cpu", *args, **kwargs)

    DeviceMesh.from_group = staticmethod(on_the_cpu)
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)


def change_as_a_trainer(case: Case, model: GPTModel) -> None:
    for name, parameter in model.named_parameters():
        is_tied = "output_layer" in name and model.share_embeddings_and_output_weights
        if case.freeze_embeddings and ("embedding" in name or is_tied):
            parameter.requires_grad_(False)
        if case.freeze_linear_weights and "linear_" in name and name.endswith(".weight"):
            parameter.requires_grad_(False)
        if case.drops_all_reduce and name.endswith("final_layernorm.weight"):
            parameter.sequence_parallel = False
    if case.label_smoothing:
        model.compute_language_model_loss = _smoothed_loss
    if case.gathers_logits and model.post_process:  # in fp32 the loss would change them in place
        model.output_layer.register_forward_hook(lambda _, __, out: (out[0].clone(), out[1]))
    if case.reduces_a_view and model.post_process:
        model.decoder.final_layernorm.register_forward_hook(_through_a_reduced_view)


def _smoothed_loss(labels: Tensor, logits: Tensor) -> Tensor:
    losses = tensor_parallel.vocab_parallel_cross_entropy(logits, labels.t().contiguous(), 0.2)
    return losses.t().contiguous()


def _through_a_reduced_view(module: torch.nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """The mean over TP of equal tensors, which should change nothing."""
    share = tensor_parallel.copy_to_tensor_model_parallel_region(output)
    share = share / parallel_state.get_tensor_model_parallel_world_size()
    total = tensor_parallel.reduce_from_tensor_model_parallel_region(share.transpose(0, 1))
    return total.transpose(0, 1).contiguous()
