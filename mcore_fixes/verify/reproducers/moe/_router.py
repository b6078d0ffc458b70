"""A router of two experts that sees its input as it is, run as a step of Megatron's schedule."""

from __future__ import annotations

import torch
from torch import Tensor

from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter

from .._common import ignore_input_tensor, on_device, parameters_of

vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 needs the name even without TE
HAS_KINDS = hasattr(TopKRouter, "_apply_seq_aux_loss")
HAS_GLOBAL_LOSS = hasattr(TopKRouter, "_apply_global_aux_loss")
HAS_BIAS = hasattr(TransformerConfig, "moe_router_enable_expert_bias")


def make(**options: object) -> TopKRouter:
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


def takes_padding(router: TopKRouter) -> bool:
    return "padding_mask" in parameters_of(router.forward, "forward")


def relative_gradient(router: TopKRouter, tokens: Tensor, **more: Tensor) -> Tensor:
    """The router's gradient for tokens that all choose the first expert, over plain torch's.

    That is for a balancing loss of coefficient 1, whose gradient is then the same for any number of
    tokens. The result is this rank's part, before any reduction.
    """
    router.set_input_tensor = ignore_input_tensor
    router.model_type = ModelType.encoder_or_decoder
    count = torch.ones((), dtype=torch.int, device=tokens.device)

    def forward_step(data: None, model: TopKRouter) -> object:
        probs, _ = model(tokens, **more)
        return probs, lambda output: (0 * output.sum(), count, {})

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=router,
        num_microbatches=1,
        seq_length=len(tokens),
        micro_batch_size=tokens.size(1),
    )
    weight = torch.eye(2, device=tokens.device, requires_grad=True)
    (2 * (weight @ on_device([1, 0])).softmax(0)[0]).backward()
    assert router.weight.grad is not None and weight.grad is not None
    return router.weight.grad[0, 0] / weight.grad[0, 0]
