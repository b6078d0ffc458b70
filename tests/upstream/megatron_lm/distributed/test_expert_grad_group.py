import importlib.util
import inspect
from types import SimpleNamespace

import pytest
import torch

from megatron.core import package_info, parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    param_is_not_tensor_parallel_duplicate,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import experts
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None
needs_te = pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')
needs_the_fault = pytest.mark.skipif(
    package_info.MINOR >= 19, reason='this release has its own cure, which gets this case wrong'
)


class Expert(torch.nn.Module):
    def __init__(self, config, bias, is_expert=True):
        super().__init__()
        self.config = config
        common = {'config': config, 'init_method': torch.nn.init.ones_, 'bias': bias}
        common.update(is_expert=is_expert, skip_bias_add=True)
        self.up = ColumnParallelLinear(4, 4, **common)
        self.down = RowParallelLinear(4, 4, input_is_parallel=True, **common)

    def forward(self, inputs):
        for layer in (self.up, self.down):
            output, bias = layer(inputs)
            inputs = output if bias is None else output + bias
        return inputs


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


def make_config(tp, expert_tp, ep=1, **options):
    Utils.initialize_model_parallel(
        tp, 1, expert_tensor_parallel_size=expert_tp, expert_model_parallel_size=ep
    )
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    return TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=4,
        num_moe_experts=2,
        tensor_model_parallel_size=tp,
        expert_tensor_parallel_size=expert_tp,
        expert_model_parallel_size=ep,
        use_cpu_initialization=True,
        add_bias_linear=False,
        **options,
    )


def reduced_gradients(expert, value=None):
    """Each rank's input is `value`, or else its rank plus one."""
    model = DistributedDataParallel(expert.config, DistributedDataParallelConfig(), expert.cuda())
    model(torch.full((1, 1, 4), float(value or Utils.rank + 1)).cuda()).sum().backward()
    finalize_model_grads([model])
    scale = parallel_state.get_data_parallel_world_size()
    return {name: (p.main_grad * scale).unique().tolist() for name, p in expert.named_parameters()}


@pytest.mark.filterwarnings('ignore:`sequence_parallel` is set')
class TestExpertGradGroup:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize(
        'tp, expert_tp, ep', [(2, 1, 1), (4, 1, 1), (4, 2, 1), (1, 2, 1), (2, 2, 1), (2, 1, 2)]
    )
    def test_gradients_are_summed_over_the_replicas(self, tp, expert_tp, ep):
        config = make_config(tp, expert_tp, ep, sequence_parallel=tp > 1)
        gradients = reduced_gradients(Expert(config, bias=False))
        # Ranks that are a multiple of expert_tp * ep apart hold the same shard.
        step = expert_tp * ep
        total = sum(rank + 1 for rank in range(Utils.rank % step, Utils.world_size, step))
        assert gradients == {'up.weight': [4 * total], 'down.weight': [4 * total]}

    @needs_the_fault
    def test_same_tokens_on_the_tp_ranks_count_once(self):
        """Without sequence parallelism, which MoE layers allow in eval mode."""
        expert = Expert(make_config(2, 1), bias=False)
        gradients = reduced_gradients(expert, value=Utils.rank // 2 + 1)
        total = sum(range(1, Utils.world_size // 2 + 1))
        assert gradients == {'up.weight': [4 * total], 'down.weight': [4 * total]}

    @needs_the_fault
    def test_expert_tp_that_only_the_groups_know(self):
        config = make_config(2, 1, sequence_parallel=True)
        config.expert_tensor_parallel_size = 2  # its default, which follows TP
        total = sum(range(1, Utils.world_size + 1))
        assert reduced_gradients(Expert(config, bias=False))['up.weight'] == [4 * total]

    @needs_te
    @pytest.mark.parametrize('kind', ['te', 'te-grouped'])
    @pytest.mark.parametrize('tp, expert_tp, ep', [(2, 1, 1), (4, 2, 1), (2, 2, 1), (1, 1, 2)])
    def test_transformer_engines_layers(self, kind, tp, expert_tp, ep):
        config = make_config(tp, expert_tp, ep, sequence_parallel=tp > 1)
        layers = expert_layers(kind, config, bias=True)
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), layers)
        for parameter in layers.parameters():
            parameter.main_grad.fill_(Utils.rank + 1)
        model.finish_grad_sync()
        step, scale = expert_tp * ep, parallel_state.get_data_parallel_world_size()
        total = sum(rank + 1 for rank in range(Utils.rank % step, Utils.world_size, step))
        for name, parameter in layers.named_parameters():
            assert (parameter.main_grad * scale).unique().tolist() == [total], name

    @needs_the_fault
    @pytest.mark.parametrize('bias', [False, True])
    def test_weights_that_the_trainer_marks_count_once(self, bias):
        expert = Expert(make_config(2, 1, sequence_parallel=True), bias=bias)
        for parameter in expert.parameters():
            parameter.sequence_parallel = True
        total = sum(range(1, Utils.world_size + 1))
        assert reduced_gradients(expert)['up.weight'] == [4 * total]

    def test_replicas_keep_their_tokens_apart(self):
        expert = Expert(make_config(2, 1), bias=False).cuda()
        inputs = torch.full((1, 1, 4), Utils.rank + 1.0).cuda().requires_grad_()
        output = expert(inputs)
        output.backward(inputs.detach())
        assert torch.equal(output, 16 * inputs) and torch.equal(inputs.grad, 16 * inputs)

    @needs_the_fault
    def test_biases_count_once(self):
        expert = Expert(make_config(2, 1, sequence_parallel=True), bias=True)
        gradients = reduced_gradients(expert)
        assert gradients['up.bias'] == [4 * Utils.world_size]
        assert gradients['down.bias'] == [Utils.world_size]
        # Every rank holds the whole expert, so none may leave a part out of the gradient norm.
        assert all(map(param_is_not_tensor_parallel_duplicate, expert.parameters()))

    @pytest.mark.parametrize('expert_tp, is_expert', [(2, True), (1, False)])
    def test_other_layers_keep_the_dense_group(self, expert_tp, is_expert):
        layers = Expert(make_config(2, expert_tp, sequence_parallel=True), False, is_expert)
        assert [p.allreduce for p in layers.parameters()] == [True, True]

    @needs_the_fault
    def test_stale_config_keeps_the_dense_group(self):
        config = make_config(2, 2, sequence_parallel=True)
        config.expert_tensor_parallel_size = 1  # as after setting TP on a finished config
        assert [p.allreduce for p in Expert(config, bias=False).parameters()] == [True, True]

    @pytest.mark.skipif(not hasattr(experts, 'GroupedMLP'), reason='this release has no GroupedMLP')
    @pytest.mark.parametrize('expert_tp', [1, 2])
    def test_grouped_mlp(self, expert_tp, monkeypatch):
        # Building the layer needs no CUDA kernel.
        monkeypatch.setattr(experts.gg, 'assert_grouped_gemm_is_available', lambda: None)
        config = make_config(2, expert_tp, moe_ffn_hidden_size=4, sequence_parallel=True)
        groups = SimpleNamespace(
            ep=parallel_state.get_expert_model_parallel_group(),
            expt_tp=parallel_state.get_expert_tensor_parallel_group(),
            expt_dp=parallel_state.get_expert_data_parallel_group(),
        )
        takes_groups = len(inspect.signature(experts.GroupedMLP).parameters) > 2
        layer = experts.GroupedMLP(2, config, *[groups] * takes_groups)
        assert [p.allreduce for p in layer.parameters()] == [expert_tp == 2] * 2
