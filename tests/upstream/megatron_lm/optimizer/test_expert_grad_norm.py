import importlib.util
import inspect

import pytest
import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None
needs_te = pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')
KINDS = ['local', *(pytest.param(kind, marks=needs_te) for kind in ('te', 'te-grouped'))]


def expert_layers(kind, config, bias):
    """An expert's column-parallel and row-parallel layers, 4 by 4."""
    options = {'config': config, 'init_method': torch.nn.init.ones_, 'bias': bias}
    options.update(is_expert=True, skip_bias_add=True)
    column, row = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
    if kind != 'local':
        from megatron.core.extensions import transformer_engine as te

        column, row = te.TEColumnParallelLinear, te.TERowParallelLinear
    if kind == 'te-grouped':
        column, row = te.TEColumnParallelGroupedLinear, te.TERowParallelGroupedLinear
        if 'tp_group' in inspect.signature(row).parameters:
            options['tp_group'] = parallel_state.get_expert_tensor_parallel_group()
        layers = column(2, 4, 4, **options), row(2, 4, 4, **options)
    else:
        layers = column(4, 4, gather_output=False, **options), row(
            4, 4, input_is_parallel=True, **options
        )
    return torch.nn.ModuleList(layers).cuda()


def make_model(kind, tp, expert_tp, ep, bf16=False, sharded=False):
    sizes = {'expert_tensor_parallel_size': expert_tp, 'expert_model_parallel_size': ep}
    Utils.initialize_model_parallel(tp, 1, **sizes)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=4,
        num_moe_experts=2,
        add_bias_linear=False,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        use_cpu_initialization=True,
        params_dtype=torch.bfloat16 if bf16 else torch.float32,
        **sizes,
    )
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=sharded)
    dense = torch.nn.Linear(4, 4).cuda().to(config.params_dtype)
    layers = torch.nn.ModuleList([expert_layers(kind, config, bias=True), dense])
    return DistributedDataParallel(config, ddp_config, layers)


@pytest.mark.filterwarnings('ignore:`sequence_parallel` is set')
@pytest.mark.parametrize('kind', KINDS)
class TestExpertGradNorm:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    def check(self, model, ep, **options):
        """All gradients of an expert are its number plus one."""
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0, clip_grad=1e6, **options), [model])
        for parameter in model.module[0].parameters():
            parameter.main_grad.fill_(1 + parallel_state.get_expert_model_parallel_rank())
        names = dict(model.module[0].named_parameters())
        values = sum(16 if 'weight' in name else 4 for name in names)
        expected = (values * sum(n**2 for n in range(1, ep + 1))) ** 0.5
        parts = getattr(optimizer, 'chained_optimizers', [optimizer])
        assert not any(part.prepare_grads() for part in parts)
        norm = sum(float(part.get_grad_norm()) ** 2 for part in parts) ** 0.5
        torch.testing.assert_close(norm, expected, rtol=1e-6, atol=0)

    @pytest.mark.parametrize(
        'tp, expert_tp, ep', [(2, 1, 2), (2, 2, 1), (2, 2, 2), (4, 2, 2), (1, 2, 2), (1, 1, 2)]
    )
    def test_each_value_counts_once(self, kind, tp, expert_tp, ep):
        self.check(make_model(kind, tp, expert_tp, ep), ep)

    @pytest.mark.parametrize('sharded', [False, True])
    def test_optimizers_own_copies(self, kind, sharded):
        model = make_model(kind, 2, 1, 2, bf16=True, sharded=sharded)
        self.check(model, 2, bf16=True, use_distributed_optimizer=sharded)


class TestAdapterOfAnExpert:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('bf16', [False, True])
    @pytest.mark.parametrize('tp, expert_tp', [(2, 1), (2, 2), (1, 2)])
    def test_parameter_with_nothing_but_allreduce(self, tp, expert_tp, bf16):
        """As LoRA makes them. The two experts' have the gradients 3 and 4."""
        config = make_model('local', tp, expert_tp, 2, bf16).config
        layers = torch.nn.ModuleList(torch.nn.Linear(1, 1, bias=False) for _ in range(2))
        adapter = layers.cuda().to(config.params_dtype)[0].weight
        adapter.allreduce = False
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), layers)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0, clip_grad=1e6, bf16=bf16), [model])
        adapter.main_grad.fill_(3 + parallel_state.get_expert_model_parallel_rank())
        assert float(optimizer.step()[1]) == 5
