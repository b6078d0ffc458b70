import inspect

import pytest
import torch

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from tests.unit_tests.test_utilities import Utils

vars(moe_utils).setdefault('te_general_gemm', None)  # Some releases need the name even without TE.
EXPERTS, TOPK = 4, 2
TAKES_PADDING = 'padding_mask' in inspect.signature(TopKRouter.forward).parameters


def make_router(**options):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=4,
        num_moe_experts=EXPERTS,
        add_bias_linear=False,
    )
    vars(config).update(moe_router_topk=TOPK, **options)
    groups = [
        getattr(moe_utils, name)() for name in dir(moe_utils) if name.startswith('get_default_')
    ]
    router = TopKRouter(config, *groups).cuda()
    router.weight.data.copy_(torch.randn(EXPERTS, 8, generator=torch.Generator().manual_seed(1)))
    return router


def make_biased_router(**options):
    return make_router(
        moe_router_enable_expert_bias=True, moe_router_score_function='sigmoid', **options
    )


def route(router, tokens, **options):
    """Returns the experts that each token chose."""
    inputs = torch.randn(tokens, 1, 8, generator=torch.Generator().manual_seed(tokens))
    return router(inputs.cuda().to(router.weight.dtype), **options)[1]


class TestExpertBiasCounts:
    def setup_method(self):
        Utils.initialize_model_parallel(1, 1)

    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('precision', ['bf16', 'fp16'])
    @pytest.mark.parametrize('by_megatron', [True, False])
    def test_counts_are_exact(self, precision, by_megatron):
        router = make_biased_router(**{precision: True})
        if by_megatron:
            Float16Module(router.config, router)
            assert router.local_tokens_per_expert.element_size() >= 4  # before any graph capture
        else:
            router.to(torch.bfloat16 if precision == 'bf16' else torch.float16)
        expected = sum(route(router, tokens).sum(0) for tokens in (2501, 2502, 2503, 2504))
        assert router.local_tokens_per_expert.tolist() == expected.tolist()
        assert 'local_tokens_per_expert' not in router.state_dict()

    @pytest.mark.skipif(
        not hasattr(TopKRouter, '_apply_global_aux_loss'), reason='not in this release'
    )
    def test_counts_of_the_global_loss_are_exact(self):
        kind = {'moe_router_load_balancing_type': 'global_aux_loss', 'moe_aux_loss_coeff': 1.0}
        router = make_router(bf16=True, **kind)
        Float16Module(router.config, router)
        for tokens in (2501, 2502):
            route(router, tokens)
        assert (
            router.global_tokens_per_expert.double().sum().item() == 5003 * TOPK * Utils.world_size
        )

    @pytest.mark.skipif(not TAKES_PADDING, reason='not in this release')
    @pytest.mark.parametrize('tokens', [EXPERTS, 9])
    def test_padding_is_not_counted(self, tokens):
        router, padding = make_biased_router(), (torch.arange(tokens) >= 3).cuda()
        chosen = route(router, tokens, padding_mask=padding.view(-1, 1))
        assert router.local_tokens_per_expert.tolist() == chosen[:3].sum(0).tolist()
