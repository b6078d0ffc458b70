import pytest
import torch

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from tests.unit_tests.test_utilities import Utils

vars(moe_utils).setdefault('te_general_gemm', None)  # Some releases need the name even without TE.


@pytest.mark.parametrize('lengths', [[5, 2], [4, 2], [0, 0, 1], [6, 6, 5]])
def test_the_loss_goes_by_the_exact_mean_length(lengths):
    Utils.initialize_model_parallel(1, 1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=1,
        num_moe_experts=4,
        add_bias_linear=False,
        moe_router_topk=2,
        moe_router_load_balancing_type='seq_aux_loss',
        moe_aux_loss_coeff=1.0,
    )
    defaults = [name for name in dir(moe_utils) if name.startswith('get_default_')]
    router = TopKRouter(config, *[getattr(moe_utils, name)() for name in defaults]).cuda()
    router.weight.data.copy_(torch.eye(4))
    moe_utils.MoEAuxLossAutoScaler.set_loss_scale(torch.ones(()).cuda())
    logits = torch.randn(6, len(lengths), 4).cuda().requires_grad_()
    is_padding = (torch.arange(6)[:, None] >= torch.tensor(lengths)).cuda()
    probs, _ = router(logits, padding_mask=is_padding)
    found = torch.autograd.grad(0 * probs.sum(), logits)
    Utils.destroy_model_parallel()

    scores = logits.softmax(-1) * ~is_padding[..., None]
    chosen = (
        torch.zeros_like(scores).scatter(-1, logits.topk(2).indices, 1) * ~is_padding[..., None]
    )
    mean_length = sum(lengths) / len(lengths)
    loss = (scores.sum(0) * chosen.sum(0)).sum() * 4 / (2 * mean_length**2) / len(lengths)
    torch.testing.assert_close(found, torch.autograd.grad(loss, logits), rtol=1e-3, atol=1e-6)
