"""Planted bugs. Each changes a converted model, and most of them only its layer 2."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch
from torch import Tensor

from ..oracle.planted.bugs import change_input, change_keyword, change_output, scaled_backward
from ..oracle.weights import bare

Bug = Callable[[Any, Any], object]  # of the model and its layer


def plant(name: str, ddp: Any) -> None:
    model: Any = bare(ddp)
    with torch.no_grad():
        BUGS[name](model, model.decoder.layers[2])


def _set(module: Any, **fields: object) -> None:
    """In a config of the module's own, and of those in it."""
    for each in module.modules():
        if hasattr(each, "config"):
            each.config = copy.copy(each.config)
            vars(each.config).update(fields)


def _set_attribute(module: Any, name: str, change: Callable[[Any], object]) -> None:
    for each in module.modules():
        if name in vars(each):
            setattr(each, name, change(getattr(each, name)))


def _swap(tensor: Tensor, first: slice, second: slice) -> None:
    tensor[first], tensor[second] = tensor[second].clone(), tensor[first].clone()


def _swap_experts(experts: Any) -> None:
    first, second = experts.linear_fc2.weight0, experts.linear_fc2.weight5
    first.data, second.data = second.data, first.data


def _merge_documents(packing: Any) -> Any:
    merged = copy.copy(packing)
    merged.cu_seqlens_q = merged.cu_seqlens_kv = packing.cu_seqlens_q[[0, -1]]
    return merged


def _scale_some(tensor: Tensor, rows: slice, factor: float) -> Tensor:
    factors = torch.ones(len(tensor), 1, 1, dtype=tensor.dtype)
    factors[rows] = factor
    return tensor * factors


def _rope(layer: Any, change: Callable[[Tensor], Tensor]) -> None:
    change_keyword(layer, "rotary_pos_emb", change)


def _in_fp8(tensor: Tensor) -> Tensor:
    return tensor + (tensor.to(torch.float8_e4m3fn).to(tensor.dtype) - tensor).detach()


def _take_gelu(model: Any, layer: Any) -> None:
    _set(layer.mlp, bias_activation_fusion=False, activation_func=torch.nn.functional.gelu)
    layer.mlp.activation_func = torch.nn.functional.gelu


def _core(layer: Any) -> Any:
    return layer.self_attention.core_attention


def _change_losses(model: Any, change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    compute = model.compute_language_model_loss
    model.compute_language_model_loss = lambda labels, logits: compute(*change(labels, logits))


def _change_probabilities(layer: Any, change: Callable[[Tensor], Tensor]) -> None:
    change_output(layer.mlp.router, change)


BUGS: dict[str, Bug] = {
    # No bug by itself. Bridge turns it off under YaRN, and other trainers do not.
    "rope-fusion-on": lambda m, x: setattr(m.config, "apply_rope_fusion", True),
    "two-query-heads-swapped": lambda m, x: _swap(
        x.self_attention.linear_qkv.weight, slice(0, 64), slice(64, 128)
    ),
    "keys-and-values-swapped": lambda m, x: _swap(
        x.self_attention.linear_qkv.weight, slice(192, 256), slice(256, 320)
    ),
    "norms-of-a-layer-swapped": lambda m, x: x.mlp.linear_fc1.layer_norm_weight.copy_(
        x.self_attention.linear_qkv.layer_norm_weight
    ),
    "gelu-for-silu": _take_gelu,
    "attention-times-1.04": lambda m, x: change_output(x.self_attention, lambda t: t * 1.04),
    "mlp-input-in-fp8": lambda m, x: change_input(x.mlp.linear_fc2, _in_fp8),
    "rope-interleaved": lambda m, x: _set(x.self_attention, rotary_interleaved=True),
    "rope-angles-times-1.02": lambda m, x: _rope(x, lambda t: t * 1.02),
    "rope-angles-in-bf16": lambda m, x: _rope(x, lambda t: t.bfloat16().float()),
    "rope-on-half-the-channels": lambda m, x: _rope(x, lambda t: t[..., : t.size(-1) // 2]),
    "window-of-96": lambda m, x: _set_attribute(_core(x), "window_size", lambda _: (95, 0)),
    "documents-see-each-other": lambda m, x: change_keyword(
        x, "packed_seq_params", _merge_documents
    ),
    "last-tokens-lose-their-mlp": lambda m, x: change_output(
        x.mlp, lambda t: _scale_some(t, slice(-4, None), 0)
    ),
    "keys-get-no-gradient": lambda m, x: change_input(_core(x), scaled_backward(0), 1),
    "values-gradient-times-1.1": lambda m, x: change_input(_core(x), scaled_backward(1.1), 2),
    "attention-gradient-halved": lambda m, x: change_output(x.self_attention, scaled_backward(0.5)),
    "stream-gradient-times-0.98": lambda m, x: change_input(
        x.pre_mlp_layernorm, scaled_backward(0.98)
    ),
    "query-norm-skipped": lambda m, x: setattr(
        x.self_attention, "q_layernorm", torch.nn.Identity()
    ),
    "key-norm-not-loaded": lambda m, x: x.self_attention.k_layernorm.weight.fill_(1),
    "epsilon-of-0.1": lambda m, x: _set_attribute(x, "eps", lambda _: 0.1),
    "layer-not-loaded": lambda m, x: x.mlp.linear_fc2.weight.normal_(std=0.02),
    "embedding-times-1.02": lambda m, x: change_output(m.embedding, lambda t: t * 1.02),
    "final-norm-not-loaded": lambda m, x: m.decoder.final_layernorm.weight.fill_(1),
    "logits-times-1.05": lambda m, x: _change_losses(m, lambda y, z: (y, z * 1.05)),
    "labels-shifted-twice": lambda m, x: _change_losses(m, lambda y, z: (y.roll(-1, 1), z)),
    "logits-gradient-times-1.05": lambda m, x: _change_losses(
        m, lambda y, z: (y, scaled_backward(1.05)(z))
    ),
    "one-expert-too-few": lambda m, x: _change_probabilities(
        x, lambda p: p * (p > torch.where(p > 0, p, 9).amin(1, keepdim=True))
    ),
    "experts-weighted-alike": lambda m, x: _change_probabilities(
        x, lambda p: (p > 0) * p.sum(1, keepdim=True) / 4
    ),
    "sigmoid-for-softmax": lambda m, x: _set_attribute(
        x.mlp, "score_function", lambda _: "sigmoid"
    ),
    "two-experts-outputs-swapped": lambda m, x: _swap_experts(x.mlp.experts),
    "one-expert-is-zero": lambda m, x: x.mlp.experts.linear_fc2.weight3.zero_(),
    "router-gets-no-gradient": lambda m, x: _change_probabilities(x, scaled_backward(0)),
    "groups-not-limited": lambda m, x: _set(x.mlp, moe_router_group_topk=None),
    "expert-bias-reversed": lambda m, x: x.mlp.router.expert_bias.copy_(
        x.mlp.router.expert_bias.flip(0)
    ),
    "expert-bias-halved": lambda m, x: x.mlp.router.expert_bias.mul_(0.5),
    "shared-expert-times-1.1": lambda m, x: change_output(x.mlp.shared_experts, lambda t: t * 1.1),
    "routed-scale-2.4-for-2.5": lambda m, x: _set(x.mlp, moe_router_topk_scaling_factor=2.4),
    "mla-scale-without-rope-channels": lambda m, x: _set_attribute(
        x.self_attention, "softmax_scale", lambda _: 32**-0.5
    ),
    "latent-gradient-doubled": lambda m, x: change_output(
        x.self_attention.linear_kv_down_proj, scaled_backward(2)
    ),
    "norm-not-zero-centred": lambda m, x: _set_attribute(
        x.mlp.linear_fc2, "zero_centered_gamma", lambda _: False
    ),
    "local-layer-takes-global-rope": lambda m, x: _rope(x, lambda t: t.flip(0)),
    "window-lost": lambda m, x: _set_attribute(_core(x), "window_size", lambda _: (-1, 0)),
    "sinks-negated": lambda m, x: _core(x).softmax_offset.neg_(),
    "glu-offset-lost": lambda m, x: _set(x.mlp, glu_linear_offset=0.0),
    "router-bias-lost": lambda m, x: x.mlp.router.bias.zero_(),
    "projection-bias-doubled": lambda m, x: x.self_attention.linear_proj.bias.mul_(2),
}
