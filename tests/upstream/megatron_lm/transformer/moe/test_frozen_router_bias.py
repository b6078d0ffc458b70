import pytest
import torch

from megatron.core.distributed.finalize_model_grads import _update_router_expert_bias
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from tests.unit_tests.test_utilities import Utils

vars(moe_utils).setdefault('te_general_gemm', None)  # Some releases need the name even without TE.


class TestFrozenRouterBias:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('frozen', [[True, False], [False, False], [True, True]])
    def test_only_trained_routers_are_balanced(self, frozen):
        Utils.initialize_model_parallel(1, 1)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=2,
            num_attention_heads=1,
            num_moe_experts=2,
            add_bias_linear=False,
            moe_router_topk=1,
            moe_router_enable_expert_bias=True,
            moe_router_score_function='sigmoid',
            moe_router_bias_update_rate=0.25,
        )
        defaults = [name for name in dir(moe_utils) if name.startswith('get_default_')]
        groups = [getattr(moe_utils, name)() for name in defaults]
        routers = torch.nn.ModuleList(TopKRouter(config, *groups) for _ in frozen).cuda()
        for router, is_frozen in zip(routers, frozen):
            router.weight.data.copy_(torch.eye(2))
            router.requires_grad_(not is_frozen)
            router(torch.tensor([[[1.0, 0.0]]] * 4).cuda())  # all go to the first expert
        routers.register_parameter('lora_A', torch.nn.Parameter(torch.zeros(1).cuda()))
        _update_router_expert_bias([routers], config)

        right = [[0, 0] if is_frozen else [-0.25, 0.25] for is_frozen in frozen]
        assert [router.expert_bias.tolist() for router in routers] == right
