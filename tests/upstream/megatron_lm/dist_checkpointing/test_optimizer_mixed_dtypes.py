import pytest
import torch

from megatron.core import package_info
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

DTYPES = [torch.bfloat16, torch.float32, torch.bfloat16]
MARK = 'state_follows_main_params'


@pytest.fixture(autouse=True)
def without_fp8(monkeypatch):
    """Some releases ask for the version of Transformer Engine there, and raise if there is none."""
    monkeypatch.setattr(distrib_optimizer, 'quantize_param_shard', lambda *unused: None, False)


def build(values, gradients):
    """Takes one step at a rate of 0, after which Adam's first moment is a tenth of the gradient."""
    weights = torch.nn.ParameterList(
        torch.full((8, 16), value, dtype=dtype) for value, dtype in zip(values, DTYPES)
    ).cuda()
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = DistributedDataParallel(config, ddp_config, weights)
    settings = OptimizerConfig(lr=0, clip_grad=0, bf16=True, use_distributed_optimizer=True)
    chain = get_megatron_optimizer(settings, [model])
    for weight, gradient in zip(weights, gradients):
        weight.main_grad.fill_(gradient)
    chain.step()
    return weights, getattr(chain, 'chained_optimizers', [chain])[0]


def read_moments(optimizer):
    """By the value of the main weight that Adam steps."""
    return {
        float(p[0]): round(float(s['exp_avg'][0])) for p, s in optimizer.optimizer.state.items()
    }


def save(optimizer, as_before):
    """Before the cure a parameter's place was that in the buffers, and there was no mark."""
    if as_before:
        order = optimizer.opt_group_ranges[0]['params']
        optimizer.model_param_group_index_map = {p: (0, i) for i, p in enumerate(order)}
    groups = optimizer.state_dict()
    for group in groups['optimizer']['param_groups'] if as_before else ():
        group.pop(MARK, None)
    return groups, optimizer.get_parameter_state_dp_zero()


class TestOptimizerMixedDtypes:
    def setup_method(self):
        Utils.initialize_distributed()
        Utils.initialize_model_parallel(Utils.world_size, 1)

    def teardown_method(self):
        Utils.destroy_model_parallel()

    def test_state_is_filed_under_its_own_parameter(self):
        weights, optimizer = build([10, 60, 110], [10, 20, 30])
        filed = [optimizer._get_main_param_and_optimizer_states(each) for each in weights]
        assert [float(each['param'][0]) for each in filed] == [10, 60, 110]
        assert [round(float(each['exp_avg'][0])) for each in filed] == [1, 2, 3]

    @pytest.mark.parametrize('as_before', [False, True])
    def test_resuming(self, as_before):
        if as_before and package_info.MINOR >= 20:
            pytest.skip('this release does not read what earlier ones wrote')
        _, optimizer = build([10, 60, 110], [10, 20, 30])
        groups, tensors = save(optimizer, as_before)
        _, resumed = build([10, 60, 110], [0, 0, 0])
        resumed.load_state_dict(groups)
        # This format has no place for the step count that torch's Adam keeps with each parameter.
        states = list(resumed.optimizer.state.values())
        steps = [{'step': state.pop('step')} if 'step' in state else {} for state in states]
        with torch.no_grad():
            resumed.load_parameter_state_from_dp_zero(tensors)
        for state, step in zip(states, steps):
            state.update(step)
        assert read_moments(resumed) == {10: 1, 60: 2, 110: 3}
        resumed.step()
