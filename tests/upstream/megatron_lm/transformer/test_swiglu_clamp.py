import importlib.util
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from megatron.core import package_info, tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe import experts, moe_utils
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


def make_mlp(limit, dtype):
    """A dense one with biases."""
    config = make_moe(limit, is_fused=True).config
    config.add_bias_linear, config.params_dtype = True, dtype
    layers = MLPSubmodules(
        linear_fc1=tensor_parallel.ColumnParallelLinear,
        linear_fc2=tensor_parallel.RowParallelLinear,
    )
    mlp = MLP(config, layers, ffn_hidden_size=config.ffn_hidden_size).cuda()
    torch.nn.init.normal_(mlp.linear_fc1.bias)
    return mlp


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

    def test_a_limit_of_zero_is_off(self):
        moe = make_moe(1.0, is_fused=True, moe_shared_expert_overlap=True)
        for module in (moe.experts.local_experts[0], moe.shared_experts):
            module.config.activation_func_clamp_value = 0.0
        assert_as_plain_torch(moe, None)

    def test_a_limit_that_is_set_after_construction_and_a_bias(self):
        mlp, tokens = make_mlp(None, torch.float32), torch.randn(8, 1, 16).cuda()
        mlp.config.activation_func_clamp_value = 1.0
        found, _ = mlp(tokens)
        mlp.config.activation_func_clamp_value = None
        fc1 = mlp.linear_fc1.weight, mlp.linear_fc1.bias
        gate, linear = F.linear(tokens, *fc1).chunk(2, -1)
        right = (F.silu(gate.clamp(max=1)) * linear.clamp(-1, 1)) @ mlp.linear_fc2.weight.T
        results = [(each, *torch.autograd.grad(each.sum(), fc1)) for each in (found, right)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

    @pytest.mark.skipif(package_info.MINOR >= 20, reason='its own clamp rounds otherwise')
    def test_a_limit_that_is_never_reached_changes_no_bit(self):
        tokens, results = torch.randn(8, 1, 16).cuda().bfloat16(), []
        for mlp in (make_mlp(1000.0, torch.bfloat16), make_mlp(None, torch.bfloat16)):
            output, _ = mlp(tokens)
            results.append(
                (output, *torch.autograd.grad(output.sum(), mlp.linear_fc1.parameters()))
            )
        torch.testing.assert_close(*results, rtol=0, atol=0)

    @pytest.mark.skipif(package_info.MINOR >= 20, reason='upstream has mended or refuses it')
    def test_transformer_engines_activation(self):
        mlp, tokens = make_mlp(1.0, torch.float32), torch.randn(8, 1, 16).cuda()
        mlp.config.bias_activation_fusion = False
        right, _ = mlp(tokens)
        mlp.config.use_te_activation_func = True
        mlp.activation_func = lambda x: F.silu(x[..., :64]) * x[..., 64:]  # As its kernel does.
        torch.testing.assert_close(mlp(tokens)[0], right)

    @pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')
    @pytest.mark.skipif(package_info.MINOR >= 20, reason='upstream has mended or refuses it')
    def test_the_operation_fuser_is_refused(self):
        from megatron.core.extensions.transformer_engine import TEFusedMLP

        mlp = make_mlp(1.0, torch.float32)
        with pytest.raises((RuntimeError, ValueError), match='use_transformer_engine_op_fuser'):
            TEFusedMLP.forward(mlp, torch.randn(8, 1, 16).cuda())

    @pytest.mark.skipif(not hasattr(experts, 'GroupedMLP'), reason='this release has none')
    def test_legacy_grouped_experts(self, monkeypatch):
        kernels = SimpleNamespace(gmm=lambda rows, weights, *args, **kwargs: rows @ weights[0])
        package = SimpleNamespace(assert_grouped_gemm_is_available=lambda: None, ops=kernels)
        monkeypatch.setattr(experts, 'gg', package)
        config = make_moe(1.0, is_fused=False).config
        config.bf16 = True
        mlp = experts.GroupedMLP(1, config, ProcessGroupCollection.use_mpu_process_groups()).cuda()
        tokens = torch.randn(8, 16).cuda()
        found, _ = mlp(tokens, torch.tensor([8]), torch.ones(8).cuda())
        gate, linear = (tokens @ mlp.weight1).chunk(2, -1)
        right = (F.silu(gate.clamp(max=1)) * linear.clamp(-1, 1)) @ mlp.weight2
        torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-4)
