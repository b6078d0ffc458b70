"""Transformer Engine's compiled GEMMs, norms and optimizer kernels, in plain torch.

Each computes in fp32 and rounds once. The arguments are in the order in which TE's Python passes
them. What needs a quantizer, such as fp8, raises.
"""

from __future__ import annotations

import sys
from typing import Any, Sequence

import torch
from torch import Tensor

from . import te_rotary


def generic_gemm(
    a: Tensor,
    transpose_a: bool,
    b: Tensor,
    transpose_b: bool,
    out: Tensor | None,
    quantizer: object,
    out_dtype: object,
    bias: Tensor | None,
    bias_dtype: object,
    gelu: bool,
    gelu_input: object,
    is_backward: bool,
    workspace: object,
    workspace_size: int,
    accumulate: bool,
    *unused: object,
    alpha: float = 1.0,
    comm_overlap: object = None,
    **unused_keywords: object,
) -> tuple[Tensor, Tensor | None, None, None]:
    if quantizer is not None or gelu or comm_overlap is not None:
        raise NotImplementedError("the stand-in has no fp8, fused GELU or overlapped TP")
    product = alpha * _multiply(a, transpose_a, b, transpose_b)
    if bias is not None and not is_backward:
        product += bias
    if not transpose_b:
        product = product.view(*b.shape[:-1], product.size(-1))
    if out is None:
        out = product.to(_torch_dtype(out_dtype, a.dtype), copy=True)
    else:
        _write(out, product, accumulate)
    if bias is None or not is_backward:
        return out, None, None, None
    return out, _rows(b).sum(0).to(b.dtype), None, None


def te_general_grouped_gemm(
    a: Sequence[Tensor],
    transpose_a: bool,
    b: Sequence[Tensor],
    transpose_b: bool,
    outs: Sequence[Tensor],
    out_dtype: object,
    tokens_per_expert: Sequence[int],
    biases: Sequence[Tensor],
    bias_dtype: object,
    single_output: bool,
    gelu_input: object,
    is_backward: bool,
    workspace: object,
    workspace_size: int,
    accumulate: bool,
    *unused: object,
) -> Sequence[Tensor]:
    """An empty tensor stands for no bias. In the backward pass, the biases get their gradients."""
    if single_output:
        outs = outs[0].data.split(list(tokens_per_expert))
    for one_a, one_b, out, bias in zip(a, b, outs, biases):
        product = _multiply(one_a, transpose_a, one_b, transpose_b)
        if bias.numel() and is_backward:
            bias.copy_(_rows(one_b).sum(0))
        elif bias.numel():
            product += bias
        _write(out, product, accumulate)
    return biases


def _multiply(a: Tensor, transpose_a: bool, b: Tensor, transpose_b: bool) -> Tensor:
    """cuBLAS is column-major, so what it calls A times B is B @ A here."""
    left, right = _rows(b), _rows(a)
    if torch.backends.cuda.matmul.allow_tf32:  # on a GPU they always round
        left, right = _to_tf32(left), _to_tf32(right)
    return (left.t() if transpose_b else left) @ (right.t() if transpose_a else right)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten(0, -2).float()


def _to_tf32(tensor: Tensor) -> Tensor:
    """TF32 lacks the last 13 bits of fp32's mantissa."""
    return ((tensor.view(torch.int32) + (1 << 12)) >> 13 << 13).view(torch.float32)


def _write(out: Tensor, product: Tensor, accumulate: bool) -> None:
    product = product.view(out.shape)
    out.data.copy_(product + out.data if accumulate else product)


def _torch_dtype(te_dtype: object, default: torch.dtype) -> torch.dtype:
    known = sys.modules["transformer_engine.pytorch.constants"].TE_DType
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return next((dtype for dtype in dtypes if known[dtype] == te_dtype), default)


def layernorm_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Tensor | None,
    quantizer: object,
    out_dtype: object,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Without a bias it is RMSNorm, which has no mean."""
    if quantizer is not None:
        raise NotImplementedError("the stand-in has no fp8")
    rows = _rows(x)
    mean = None if bias is None else rows.mean(1)
    if mean is not None:
        rows = rows - mean[:, None]
    rstd = (rows.square().mean(1) + eps).rsqrt()
    y = rows * rstd[:, None] * (weight.detach().float() + zero_centered_gamma)
    if bias is not None:
        y += bias.detach()
    if out is None:
        out = torch.empty(x.shape, dtype=_torch_dtype(out_dtype, x.dtype))
    _write(out, y, accumulate=False)
    return out, mean, rstd


def rmsnorm_fwd(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    return layernorm_fwd(x, weight, None, *others)


def layernorm_bwd(
    grad_output: Tensor,
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dy, rstd = _rows(grad_output), rstd.view(-1, 1)
    normed = (_rows(x) if mean is None else _rows(x) - mean.view(-1, 1)) * rstd
    dnormed = dy * (weight.detach().float() + zero_centered_gamma)
    dx = dnormed - normed * (dnormed * normed).mean(1, keepdim=True)
    if mean is not None:
        dx -= dnormed.mean(1, keepdim=True)
    dx = (dx * rstd).view(x.shape).to(x.dtype, copy=True)
    return dx, (dy * normed).sum(0).to(weight.dtype), dy.sum(0).to(weight.dtype)


def rmsnorm_bwd(grad_output: Tensor, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    dx, dweight, _ = layernorm_bwd(grad_output, x, None, *others)
    return dx, dweight


def multi_tensor_l2norm(
    chunk_size: int, overflow: Tensor, lists: list[list[Tensor]], per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    norms = torch.stack([tensor.detach().float().norm() for tensor in lists[0]])
    return norms.norm().view(1), norms


def multi_tensor_scale(
    chunk_size: int, overflow: Tensor, lists: list[list[Tensor]], scale: float | Tensor
) -> None:
    for source, destination in zip(*lists):
        _write(destination, source.detach().float() * scale, accumulate=False)


def multi_tensor_adam(
    chunk_size: int,
    overflow: Tensor,
    lists: list[list[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    is_adamw: bool,
    bias_correction: bool,
    weight_decay: float,
) -> None:
    """The lists are of gradients, parameters, both moments and, optionally, fp32 main weights."""
    correction1, correction2 = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
    for grad, parameter, exp_avg, exp_avg_sq, *main in zip(*lists):
        weight, grad = (main[0] if main else parameter).float(), grad.float()
        if not is_adamw:
            grad = grad + weight_decay * weight
        exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1)
        exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        update = exp_avg / correction1 / ((exp_avg_sq / correction2).sqrt() + eps)
        if is_adamw:
            update += weight_decay * weight
        updated = weight - lr * update
        for destination in (parameter, *main):
            destination.copy_(updated)


KERNELS = {
    "generic_gemm": generic_gemm,
    "te_general_grouped_gemm": te_general_grouped_gemm,
    "layernorm_fwd": layernorm_fwd,
    "layernorm_bwd": layernorm_bwd,
    "rmsnorm_fwd": rmsnorm_fwd,
    "rmsnorm_bwd": rmsnorm_bwd,
    "multi_tensor_l2norm": multi_tensor_l2norm,
    "multi_tensor_scale": multi_tensor_scale,
    "multi_tensor_scale_tensor": multi_tensor_scale,
    "multi_tensor_adam": multi_tensor_adam,
    "fused_rope_forward": te_rotary.fused_rope_forward,
    "fused_rope_backward": te_rotary.fused_rope_backward,
    "get_cudnn_version": lambda: 91000,
    "get_cublasLt_version": lambda: 120900,
    "get_num_cublas_streams": lambda: 1,
}
