import sys

import pytest
import torch
import torch.nn.functional as F

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm import gated_delta_net
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

HEADS, WIDTH = 4, 8


class Norm(torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


class TestGdnNormGradient:
    @pytest.fixture(autouse=True)
    def without_fla(self, monkeypatch):
        """None of its kernels runs here."""
        for name in [name for name in sys.modules if name.startswith(gated_delta_net.__name__)]:
            monkeypatch.setattr(sys.modules[name], 'HAVE_FLA', True, raising=False)
        yield
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('sharded', [False, True])
    @pytest.mark.parametrize('tp, sp', [(2, False), (1, False), (2, True), (4, False)])
    def test_the_gradient_covers_all_heads(self, tp, sp, sharded):
        Utils.initialize_model_parallel(tp, 1)
        if torch.cuda.is_available():
            tensor_parallel.model_parallel_cuda_manual_seed(1)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=8,
            num_attention_heads=HEADS,
            tensor_model_parallel_size=tp,
            sequence_parallel=sp,
            activation_func=F.silu,
            linear_num_key_heads=HEADS,
            linear_num_value_heads=HEADS,
            linear_key_head_dim=WIDTH,
            linear_value_head_dim=WIDTH,
        )
        vars(config).update(deterministic_mode=True, gdn_kernel_backend='torch')
        layer = gated_delta_net.GatedDeltaNet(
            config,
            gated_delta_net.GatedDeltaNetSubmodules(out_norm=Norm),
            layer_number=1,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=sharded)
        model = DistributedDataParallel(config, ddp_config, layer.cuda())

        torch.manual_seed(1)
        values, gates = torch.randn(2, HEADS, 3, WIDTH).cuda()
        rank = parallel_state.get_tensor_model_parallel_rank()
        layer._apply_gated_norm(values.chunk(tp)[rank], gates.chunk(tp)[rank]).sum().backward()
        finalize_model_grads([model])

        whole = F.rms_norm(values, [WIDTH], eps=config.layernorm_epsilon) * F.silu(gates)
        # With the distributed optimizer only one DP rank holds the reduced gradient.
        is_holder = not sharded or parallel_state.get_data_parallel_rank() == 0
        found = layer.out_norm.weight.main_grad
        torch.testing.assert_close(found * is_holder, whole.sum((0, 1)) * is_holder)
