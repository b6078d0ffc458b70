import importlib.util

import pytest
import torch
import torch.nn.functional as F

from megatron.core import tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.spec_utils import build_module
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None
vars(moe_utils).setdefault('te_general_gemm', None)  # Some releases need the name even without TE.


def make_moe(limit, is_fused, is_grouped=False, **options):
    """One expert, which gets every token with the weight 1, and a shared one."""
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        num_moe_experts=1,
        moe_router_topk=1,
        moe_router_pre_softmax=True,
        moe_shared_expert_intermediate_size=16,
        moe_token_dispatcher_type='alltoall',
        moe_grouped_gemm=is_grouped,
        init_method_std=0.5,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=is_fused,
        activation_func_clamp_value=limit,
        use_cpu_initialization=True,
        **options,
    )
    if is_grouped:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(1, True)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(1)
    return build_module(spec, config=config).mlp.cuda()


def plain_swiglu(tokens, mlp, limit):
    fc1, fc2 = mlp.parameters()
    gate, linear = (tokens @ fc1.T).chunk(2, -1)
    limit = limit or torch.inf
    return (F.silu(gate.clamp(max=limit)) * linear.clamp(-limit, limit)) @ fc2.T


def assert_as_plain_torch(moe, limit):
    tokens = torch.randn(8, 1, 16).cuda().requires_grad_()
    right = sum(plain_swiglu(tokens, mlp, limit) for mlp in (moe.experts, moe.shared_experts))
    found, _ = moe(tokens)
    tolerance = 5e-2 if torch.cuda.is_available() else 1e-4  # TF32
    torch.testing.assert_close(found, right, rtol=tolerance, atol=tolerance)
    gradients = [torch.autograd.grad(each.sum(), tokens) for each in (found, right)]
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


class TestSwigluClamp:
    def setup_method(self):
        Utils.initialize_model_parallel(1, 1)

    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('limit, is_fused', [(1.0, True), (None, True), (1.0, False)])
    @pytest.mark.parametrize('overlap', [False, True])
    def test_routed_and_shared_experts(self, limit, is_fused, overlap):
        assert_as_plain_torch(make_moe(limit, is_fused, moe_shared_expert_overlap=overlap), limit)

    @pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')
    @pytest.mark.parametrize('limit', [1.0, None])
    def test_grouped_experts(self, limit):
        assert_as_plain_torch(make_moe(limit, is_fused=True, is_grouped=True), limit)
