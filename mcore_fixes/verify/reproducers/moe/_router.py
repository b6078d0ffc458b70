"""A router of two experts that sees its input as it is, run as a step of Megatron's schedule."""

from __future__ import annotations

from typing import Any

import torch

from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter

from .._common import on_device, parameters_of

vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 needs the name even without TE
HAS_KINDS = hasattr(TopKRouter, "_apply_seq_aux_loss")
HAS_GLOBAL_LOSS = hasattr(TopKRouter, "_apply_global_aux_loss")
HAS_BIAS = hasattr(TransformerConfig, "moe_router_enable_expert_bias")


def make(**options: Any) -> Any:
    config = TransformerConfig(
        num_layers=1, hidden_size=2, num_attention_heads=2, num_moe_experts=2, add_bias_linear=False
    )
    vars(config).update(moe_router_topk=1, moe_router_pre_softmax=True, **options)
    groups = [
        getattr(moe_utils, name)() for name in dir(moe_utils) if name.startswith("get_default_")
    ]
    router = TopKRouter(config, *groups).cuda()
    router.weight.data.copy_(torch.eye(2))
    return router


def takes_padding(router: Any) -> bool:
    return "padding_mask" in parameters_of(router.forward, "forward")


def strength(router: Any, tokens: Any, **more: Any) -> Any:
    """The router's gradient for tokens that all choose the first expert, against plain torch's.

    That is for a balancing loss of coefficient 1, whose gradient is then the same for any number of
    tokens. The result is this rank's part, before any reduction.
    """
    router.set_input_tensor, router.model_type = id, ModelType.encoder_or_decoder
    count = torch.ones((), dtype=torch.int, device=tokens.device)
    get_forward_backward_func()(
        forward_step_func=lambda data, model: (
            model(tokens, **more)[0],
            lambda probs: (0 * probs.sum(), count, {}),
        ),
        data_iterator=None,
        model=router,
        num_microbatches=1,
        seq_length=len(tokens),
        micro_batch_size=tokens.size(1),
    )
    weight = torch.eye(2, device=tokens.device, requires_grad=True)
    (2 * (weight @ on_device([1, 0])).softmax(0)[0]).backward()
    return router.weight.grad[0, 0] / weight.grad[0, 0]
