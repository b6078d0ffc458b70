import contextlib
import copy
import importlib.util

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from tests.unit_tests.test_utilities import Utils

# Megatron-FSDP is also released on its own.
PACKAGES = [pytest.param('megatron.core.distributed.fsdp.src.megatron_fsdp', id='embedded')]
# By one of its modules, since a folder of Megatron-LM's tests has the same name.
if all(map(importlib.util.find_spec, ['megatron_fsdp', 'megatron_fsdp.uneven_dtensor'])):
    PACKAGES.append(pytest.param('megatron_fsdp', id='standalone'))
DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'

MICROBATCHES = 3


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, hidden):
        return self.second(self.first(hidden).tanh())


def batch(step, microbatch, rank):
    generator = torch.Generator().manual_seed(100 * step + 10 * microbatch + rank)
    return torch.randn(2, 4, generator=generator).to(DEVICE).requires_grad_()


def check(package, mesh, reference_loss, no_sync, prepare=id, **options):
    """Three steps of SGD, against plain torch."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(Layer()).to(DEVICE)
    plain = copy.deepcopy(model)
    model, optimizer = importlib.import_module(f'{package}.fully_shard').fully_shard(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        device_mesh=mesh,
        dp_shard_dim='dp',
        tp_dim='tp',
        fsdp_unit_modules=[Layer],
        device=torch.device(DEVICE),
        sync_model_each_microbatch=not no_sync,
        **options,
    )
    prepare(model)
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in range(3):
        for index in range(MICROBATCHES):
            is_early = no_sync and index < MICROBATCHES - 1
            with model.no_sync() if is_early else contextlib.nullcontext():
                model(batch(step, index, Utils.rank)).square().mean().backward()
            reference_loss(plain, step, index).backward()
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
        with torch.no_grad():
            torch.testing.assert_close(
                model(batch(9, 0, 0)), plain(batch(9, 0, 0)), rtol=1e-3, atol=1e-4
            )


def own_loss(plain, step, index):
    return plain(batch(step, index, Utils.rank)).square().mean()


def lone_mesh():
    names = 'others', 'dp', 'tp'
    return init_device_mesh(DEVICE, (Utils.world_size, 1, 1), mesh_dim_names=names)


@pytest.mark.parametrize('no_sync', [False, True])
@pytest.mark.parametrize('package', PACKAGES)
class TestLoneRankGradients:
    def setup_method(self):
        Utils.initialize_distributed()

    @pytest.mark.parametrize('strategy', ['optim_grads', 'optim_grads_params'])
    def test_one_replica(self, package, no_sync, strategy):
        check(package, lone_mesh(), own_loss, no_sync, zero_dp_strategy=strategy)

    def test_scaled_as_experts_are(self, package, no_sync):
        """At EP=DP=2 an expert is on one rank, and its gradient is still divided by DP."""

        def halve(model):
            for group in model.param_and_grad_buffer.parameter_groups:
                group.main_grad_buffer.gradient_scaling_factor = 0.5

        check(package, lone_mesh(), lambda *args: own_loss(*args) / 2, no_sync, halve)

    def test_larger_group(self, package, no_sync):
        def mean_loss(plain, step, index):
            ranks = range(Utils.world_size)
            return sum(plain(batch(step, index, r)).square().mean() for r in ranks) / len(ranks)

        mesh = init_device_mesh(DEVICE, (Utils.world_size, 1), mesh_dim_names=('dp', 'tp'))
        check(package, mesh, mean_loss, no_sync)
