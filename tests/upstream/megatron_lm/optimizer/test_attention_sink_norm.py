import importlib.util

import pytest
import torch

from megatron.core import package_info, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None
needs_te = pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')


class TestAttentionSinkNorm:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('tp, sharded', [(1, False), (2, False), (4, False), (2, True)])
    @pytest.mark.parametrize('kind', ['local', pytest.param('te', marks=needs_te)])
    def test_the_sink_of_every_head_counts(self, kind, tp, sharded):
        Utils.initialize_model_parallel(tp, 1)
        if torch.cuda.is_available():
            tensor_parallel.model_parallel_cuda_manual_seed(1)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=1024,
            num_attention_heads=512,
            tensor_model_parallel_size=tp,
            softmax_type='learnable',
        )
        build = DotProductAttention
        if kind == 'te':
            from megatron.core.extensions.transformer_engine import TEDotProductAttention as build
        attention = build(config, 1, AttnMaskType.causal, 'self').cuda()
        if sharded and package_info.MINOR < 21:  # A trainer's own cure is still allowed.
            tensor_parallel.set_tensor_model_parallel_attributes(
                attention.softmax_offset, True, 0, 1
            )
        ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=sharded)
        model = DistributedDataParallel(config, ddp_config, attention)
        optimizer = get_megatron_optimizer(
            OptimizerConfig(lr=0, clip_grad=1e6, use_distributed_optimizer=sharded), [model]
        )
        whole = torch.arange(512.0)
        own = whole.chunk(tp)[parallel_state.get_tensor_model_parallel_rank()]
        attention.softmax_offset.main_grad.copy_(own)
        assert not optimizer.prepare_grads()
        norm = float(optimizer.get_grad_norm())
        torch.testing.assert_close(norm, float(whole.norm()), rtol=1e-5, atol=0)
