import pytest
import torch

from megatron.bridge.models.gemma.gemma3_provider import TERowParallelLinearLayerNorm
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig


@pytest.fixture
def groups():
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()


@pytest.mark.parametrize("epsilon", [1e-6, 1e-5, 1e-3])
def test_the_norm_takes_the_configs_epsilon(epsilon, groups):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=2,
        normalization="RMSNorm",
        layernorm_epsilon=epsilon,
        use_cpu_initialization=True,
    )
    layer = TERowParallelLinearLayerNorm(
        32,
        32,
        config=config,
        init_method=config.init_method,
        bias=False,
        input_is_parallel=True,
        skip_bias_add=True,
        is_expert=False,
    ).cuda()
    hidden = 1e-3 * torch.randn(4, 1, 32).cuda()
    expected = hidden / (hidden.square().mean(-1, keepdim=True) + epsilon).sqrt()
    torch.testing.assert_close(layer.post_layernorm(hidden), expected)
