import importlib.util

import pytest
import torch

from megatron.core import package_info, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None


@pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')
class TestDuplicatedLinearNorm:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize('tp, sharded', [(2, False), (1, False), (4, False), (2, True)])
    @pytest.mark.parametrize('is_rebuilt', [False, True])
    def test_each_value_counts_once(self, tp, sharded, dtype, is_rebuilt):
        from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TELinear

        Utils.initialize_model_parallel(tp, 1)
        if torch.cuda.is_available():
            tensor_parallel.model_parallel_cuda_manual_seed(1)
        precision = {'bf16': dtype == torch.bfloat16, 'params_dtype': dtype}
        config = TransformerConfig(
            num_layers=1,
            hidden_size=16,
            num_attention_heads=4,
            tensor_model_parallel_size=tp,
            use_cpu_initialization=True,
            **precision,
        )
        options = {
            'config': config,
            'init_method': torch.nn.init.ones_,
            'bias': True,
            'skip_bias_add': False,
            'skip_weight_param_allocation': False,
        }
        duplicated = TELinear(16, 16, parallel_mode='duplicated', **options)
        if is_rebuilt:  # As after the meta device, which replaces the parameters.
            duplicated.to('meta').to_empty(device=torch.cuda.current_device())
            duplicated.reset_parameters()
        if package_info.MINOR < 17:  # Weight export and LoRA go by this.
            assert duplicated.weight.tensor_model_parallel
        column = TEColumnParallelLinear(16, 16, gather_output=False, is_expert=False, **options)
        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=sharded, grad_reduce_in_fp32=True
        )
        layers = torch.nn.Sequential(duplicated, column).cuda()
        optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=0, clip_grad=1e6, use_distributed_optimizer=sharded, **precision),
            [DistributedDataParallel(config, ddp_config, layers)],
        )

        whole = torch.arange(256.0).view(16, 16)
        duplicated.weight.main_grad.copy_(whole)
        duplicated.bias.main_grad.copy_(whole[-1])
        own = whole.chunk(tp)[parallel_state.get_tensor_model_parallel_rank()]
        column.weight.main_grad.copy_(own)
        assert not optimizer.prepare_grads()
        expected = float(torch.cat([whole, whole[-1:], whole]).norm())
        torch.testing.assert_close(float(optimizer.get_grad_norm()), expected, rtol=1e-5, atol=0)
