import importlib.util

import pytest
import torch

from megatron.core import tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None
KINDS = ['local', pytest.param('te', marks=pytest.mark.skipif(not HAVE_TE, reason='needs TE'))]


def finalized_gradient(kind, tp, expert_tp, ep, is_expert=True):
    """Before the reductions, the bias's gradient on each rank is two to the power of the rank."""
    sizes = {'expert_tensor_parallel_size': expert_tp, 'expert_model_parallel_size': ep}
    Utils.initialize_model_parallel(tp, 1, **sizes)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=4,
        num_moe_experts=4,
        add_bias_linear=False,
        tensor_model_parallel_size=tp,
        sequence_parallel=True,
        use_cpu_initialization=True,
        calculate_per_token_loss=True,  # So that DDP sums.
        **sizes,
    )
    build = tensor_parallel.RowParallelLinear
    if kind == 'te':
        from megatron.core.extensions.transformer_engine import TERowParallelLinear as build
    options = {
        'bias': True,
        'input_is_parallel': True,
        'skip_bias_add': True,
        'is_expert': is_expert,
    }
    layer = build(4, 4, config=config, init_method=torch.nn.init.ones_, **options).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
    layer.bias.main_grad.fill_(2**Utils.rank)
    finalize_model_grads([model])
    return layer.bias.main_grad.unique().tolist()


@pytest.mark.parametrize('kind', KINDS)
class TestExpertRowBias:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize(
        'tp, expert_tp, ep', [(2, 1, 2), (2, 1, 1), (4, 1, 4), (4, 2, 2), (4, 2, 1)]
    )
    def test_is_summed_once_over_its_own_replicas(self, kind, tp, expert_tp, ep):
        gradient, step = finalized_gradient(kind, tp, expert_tp, ep), expert_tp * ep
        replicas = range(Utils.rank % step, Utils.world_size, step)
        assert gradient == [sum(2**rank for rank in replicas)]

    @pytest.mark.parametrize('expert_tp, is_expert', [(2, True), (1, False)])
    def test_is_still_summed_over_a_tp_group_of_its_own(self, kind, expert_tp, is_expert):
        assert finalized_gradient(kind, 2, expert_tp, 1, is_expert) == [2**Utils.world_size - 1]
