import pytest
import torch

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from tests.unit_tests.test_utilities import Utils


@pytest.mark.parametrize('precision', ['bf16', 'fp16'])
@pytest.mark.parametrize('way', ['before the cast', 'copied in', 'load_state_dict'])
def test_a_loaded_bias_keeps_its_values(way, precision):
    Utils.initialize_model_parallel(1, 1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        num_moe_experts=64,
        add_bias_linear=False,
        moe_router_enable_expert_bias=True,
        moe_router_score_function='sigmoid',
        **{precision: True},
    )
    groups = [getattr(moe_utils, n)() for n in dir(moe_utils) if n.startswith('get_default_')]
    router = TopKRouter(config, *groups).cuda()
    bias = (4 + 0.05 * torch.randn(64)).cuda()
    if way == 'before the cast':
        router.expert_bias.copy_(bias)
    Float16Module(config, router)
    if way == 'copied in':
        router.expert_bias.copy_(bias)
    if way == 'load_state_dict':
        router.load_state_dict({'expert_bias': bias}, strict=False)
    Utils.destroy_model_parallel()
    assert router.weight.itemsize == 2
    assert router.expert_bias.tolist() == bias.tolist()
