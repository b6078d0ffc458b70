from unittest import mock

import pytest
import torch

from megatron.core import package_info, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import experts
from tests.unit_tests.test_utilities import Utils

MARKS = ('tensor_model_parallel', 'partition_dim', 'partition_stride')


def make_layers(tp, initialize, **fields):
    """Three weights of 8 by 8."""
    Utils.initialize_model_parallel(tp, 1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=4,
        tensor_model_parallel_size=tp,
        use_cpu_initialization=True,
        perform_initialization=initialize,
        **fields,
    )
    options = {'config': config, 'init_method': torch.nn.init.ones_}
    linear = {**options, 'bias': False, 'skip_bias_add': False}
    return config, torch.nn.ModuleList(
        [
            tensor_parallel.VocabParallelEmbedding(8, 8, **options),
            tensor_parallel.ColumnParallelLinear(8, 8, stride=2, **linear),
            tensor_parallel.RowParallelLinear(8, 8, input_is_parallel=True, **linear),
        ]
    )


def marks(module):
    return [[getattr(p, name, None) for name in MARKS] for p in module.parameters()]


class TestUninitializedGradNorm:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('tp, bf16', [(1, False), (2, False), (4, True)])
    def test_every_shard_counts(self, tp, bf16):
        config, layers = make_layers(
            tp, False, params_dtype=torch.bfloat16 if bf16 else torch.float
        )
        for parameter in layers.parameters():  # as megatron.training does
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), layers.cuda())
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0, clip_grad=1e6, bf16=bf16), [model])
        for parameter in layers.parameters():
            parameter.main_grad.fill_(1)
        torch.testing.assert_close(float(optimizer.step()[1]), (3 * 64) ** 0.5, rtol=1e-6, atol=0)

    def test_marks_are_those_of_initialization(self):
        assert marks(make_layers(2, False)[1]) == marks(make_layers(2, True)[1])

    def test_grouped_experts(self):
        if not hasattr(experts, 'gg'):
            pytest.skip('this release has no GroupedMLP')

        def build(initialize):
            config = make_layers(2, initialize, num_moe_experts=2, add_bias_linear=False)[0]
            names = experts.GroupedMLP.__init__
            while hasattr(names, '__wrapped__'):
                names = names.__wrapped__
            groups = [
                n for n in names.__code__.co_varnames if n in ('pg_collection', 'model_comm_pgs')
            ]
            given = {}
            if groups:
                from megatron.core.transformer.moe import moe_utils

                default = next(
                    v for k, v in vars(moe_utils).items() if k.startswith('get_default_')
                )
                given = {groups[0]: default()}
            with mock.patch.object(experts.gg, 'assert_grouped_gemm_is_available'):
                return experts.GroupedMLP(2, config, **given)

        assert marks(build(False)) == marks(build(True)) == [[True, 1, 1], [True, 0, 1]]

    @pytest.mark.skipif(not 13 <= package_info.MINOR < 18, reason='no tp_group, or its own cure')
    def test_a_trainers_own_attributes_and_its_replicated_layers(self):
        Utils.initialize_model_parallel(2, 1)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=4,
            num_attention_heads=2,
            tensor_model_parallel_size=2,
            perform_initialization=False,
        )
        alone = parallel_state.get_context_parallel_group()
        sharded, replicated = (
            tensor_parallel.ColumnParallelLinear(
                4, 4, config=config, init_method=None, tp_group=each
            )
            for each in (None, alone)
        )
        tensor_parallel.set_tensor_model_parallel_attributes(sharded.weight, True, 0, 2)
        assert sharded.weight.partition_stride == 2
        counts_here = tensor_parallel.param_is_not_tensor_parallel_duplicate(replicated.weight)
        assert counts_here == (parallel_state.get_tensor_model_parallel_rank() == 0)
