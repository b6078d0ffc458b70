"""cuDNN's fused attention in plain torch, which Transformer Engine's context parallelism calls.

It takes `sbhd`, `bshd` and unpadded `thd`, with a causal mask or none. The ring, the all-to-all and
the all-gather around it are TE's own code. The order of the compiled functions' arguments changes
from release to release, so we replace the thin Python functions above them, and read the arguments
by name.
"""

from __future__ import annotations

import functools
import inspect
from types import ModuleType, SimpleNamespace
from typing import Any, Callable
from unittest import mock

import torch
from torch import Tensor

from ..fix import Function


def replace_kernels(fused_attn: ModuleType) -> None:
    fused_attn.fused_attn_fwd = _by_name(_forward, fused_attn.fused_attn_fwd)
    fused_attn.fused_attn_bwd = _by_name(_backward, fused_attn.fused_attn_bwd)


def _by_name(kernel: Callable[[SimpleNamespace], object], original: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = SimpleNamespace(**bound.arguments)
        arguments.heads = arguments.q.size(-2)
        return kernel(arguments)

    return call


def _forward(call: SimpleNamespace) -> tuple[Tensor, list[Tensor]]:
    scores = _scores(call)
    log_sum_exp = scores.logsumexp(-1, keepdim=True)  # [b, h, s, 1]
    output = (scores - log_sum_exp).exp() @ _to_bhsd(call, call.v)
    rng_state = torch.zeros(2, dtype=torch.int64)
    return _from_bhsd(call, output, heads=call.heads), [log_sum_exp, rng_state]


def _backward(call: SimpleNamespace) -> list[Tensor | None]:
    """In the ring, the given output and log-sum-exp are those over all ranks' keys."""
    q, k, v, output, grad = (_to_bhsd(call, t) for t in (call.q, call.k, call.v, call.o, call.d_o))
    probs = (_scores(call) - call.aux_ctx_tensors[0].view(*q.shape[:3], 1)).exp()
    dscores = probs * (grad @ v.mT - (grad * output).sum(-1, keepdim=True)) * _scale(call)
    dq = _from_bhsd(call, dscores @ k, heads=call.heads)
    dk = _from_bhsd(call, dscores.mT @ q, heads=call.k.size(-2))
    dv = _from_bhsd(call, probs.mT @ grad, heads=call.v.size(-2))
    return [dq, dk, dv, None, None]


def _scores(call: SimpleNamespace) -> Tensor:
    has_window = call.window_size[0] >= 0 or call.window_size[1] > 0
    has_sinks = getattr(call, "softmax_type", "vanilla") != "vanilla"
    is_packed = call.qkv_layout.startswith("t")
    is_padded = "padding" in call.attn_mask_type and not is_packed
    if call.dropout or call.attn_bias_type != "no_bias" or has_window or has_sinks or is_padded:
        raise NotImplementedError("the stand-in has no dropout, bias, window, sinks or padding")
    scores = _to_bhsd(call, call.q) @ _to_bhsd(call, call.k).mT * _scale(call)
    if is_packed:
        documents = torch.bucketize(torch.arange(len(call.q)), call.cu_seqlens_q, right=True)
        scores = scores.masked_fill(documents[:, None] != documents, -torch.inf)
    if "causal" not in call.attn_mask_type:
        return scores
    queries, keys = scores.shape[-2:]
    diagonal = keys - queries if "bottom_right" in call.attn_mask_type else 0
    return scores.masked_fill(torch.ones(queries, keys).triu(diagonal + 1).bool(), -torch.inf)


def _scale(call: SimpleNamespace) -> float:
    return call.q.size(-1) ** -0.5 if call.attn_scale is None else call.attn_scale


def _to_bhsd(call: SimpleNamespace, tensor: Tensor) -> Tensor:
    """Each key or value head is repeated for the query heads of its group."""
    tensor = tensor.detach().float()
    if call.qkv_layout.startswith("t"):
        tensor = tensor[None]
    if tensor.dim() == 3:  # the heads are flattened
        tensor = tensor.unflatten(2, (call.heads, -1))
    tensor = tensor.repeat_interleave(call.heads // tensor.size(2), dim=2)
    return tensor.permute(1, 2, 0, 3) if call.qkv_layout[0] == "s" else tensor.transpose(1, 2)


def _from_bhsd(call: SimpleNamespace, tensor: Tensor, heads: int) -> Tensor:
    tensor = tensor.unflatten(1, (heads, -1)).sum(2)
    tensor = tensor.permute(2, 0, 1, 3) if call.qkv_layout[0] == "s" else tensor.transpose(1, 2)
    if call.qkv_layout.startswith("t"):
        tensor = tensor[0]
    return tensor.to(call.q.dtype, memory_format=torch.contiguous_format, copy=True)


def choose_only_if_needed(utils: ModuleType) -> None:
    """Without CP or packing, TE's own unfused attention runs, which is plain torch already."""
    choose = utils.get_attention_backend

    def get_attention_backend(attention_params: Any) -> Any:
        is_needed = attention_params.context_parallel or attention_params.qkv_layout[0] == "t"
        name = "F16_arbitrary_seqlen" if is_needed else "No_Backend"
        backend = utils.FusedAttnBackend[name]
        answer = (backend, "") if hasattr(utils, "FusedAttentionParams") else backend  # as in 2.21
        with mock.patch.object(utils.tex, "get_fused_attn_backend", return_value=answer):
            return _with_fp32_as_fp16(choose, attention_params.qkv_dtype, attention_params)

    utils.get_attention_backend = get_attention_backend


def accept_fp32(backends: ModuleType) -> None:
    """cuDNN takes only 16 bits, but only fp32 can show that a layout is exact."""
    forward = backends.FusedAttention.forward

    def accepting(self: torch.nn.Module, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _with_fp32_as_fp16(forward, query.dtype, self, query, *args, **kwargs)

    backends.FusedAttention.forward = accepting


def wait_only_once(context_parallel: ModuleType) -> None:
    """The ring waits twice for each message. NCCL allows that, and gloo hangs."""
    communicate = context_parallel.flash_attn_p2p_communicate

    def communicating(*args: object, **kwargs: object) -> list[SimpleNamespace]:
        works = communicate(*args, **kwargs)
        return [SimpleNamespace(wait=functools.lru_cache(work.wait)) for work in works]

    context_parallel.flash_attn_p2p_communicate = communicating


def _with_fp32_as_fp16(function: Function, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    if dtype != torch.float32:
        return function(*args, **kwargs)
    with mock.patch.object(torch, "float16", torch.float32):
        return function(*args, **kwargs)
