import pytest
import torch

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


def build():
    """Each rank gets a part of several parameters."""
    weights = torch.nn.ParameterList(torch.ones(8, 8) for _ in range(32)).cuda()
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    settings = OptimizerConfig(lr=0.1, weight_decay=0, use_distributed_optimizer=True)
    return get_megatron_optimizer(settings, [DistributedDataParallel(config, ddp_config, weights)])


def step(optimizer, gradient):
    for parameter in optimizer.get_parameters():
        parameter.grad = torch.full_like(parameter, gradient)
    optimizer.optimizer.step()


class TestResumeAdamStep:
    """These fail only with torch's own Adam, so without Transformer Engine and apex."""

    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('has_stepped', [False, True])
    def test_same_weights_as_plain_adam(self, has_stepped, tmp_path):
        Utils.initialize_model_parallel(1, 1)
        optimizer, resumed = build(), build()
        for gradient in (1, -2, 3):
            step(optimizer, gradient)
        moments = [optimizer.optimizer.state[p] for p in optimizer.get_parameters()]
        torch.save(
            [optimizer.state_dict(), optimizer.get_parameters(), moments], tmp_path / 'state'
        )
        if has_stepped:
            step(resumed, 5)
        state_dict, values, moments = torch.load(tmp_path / 'state', weights_only=False)
        resumed.load_state_dict(state_dict)
        for parameter, value, saved in zip(resumed.get_parameters(), values, moments):
            parameter.data.copy_(value)
            for name in ('exp_avg', 'exp_avg_sq'):
                resumed.optimizer.state[parameter][name].copy_(saved[name])
        for gradient in (4, -1):
            step(resumed, gradient)

        plain = torch.ones((), requires_grad=True)
        adam = torch.optim.Adam([plain], lr=0.1)
        for gradient in (1, -2, 3, 4, -1):
            plain.grad = torch.tensor(float(gradient))
            adam.step()
        found = torch.cat(resumed.get_parameters()).cpu()
        torch.testing.assert_close(found, plain.detach().expand_as(found))
        resumed.state_dict()  # which insists on one count for all
