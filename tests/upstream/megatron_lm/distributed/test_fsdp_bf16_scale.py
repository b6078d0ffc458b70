import importlib.util

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from tests.unit_tests.test_utilities import Utils

# Megatron-FSDP is also released on its own.
PACKAGES = [pytest.param('megatron.core.distributed.fsdp.src.megatron_fsdp', id='embedded')]
if all(map(importlib.util.find_spec, ['megatron_fsdp', 'megatron_fsdp.uneven_dtensor'])):
    PACKAGES.append(pytest.param('megatron_fsdp', id='standalone'))
DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


def shard(package, layer, **options):
    Utils.initialize_distributed()
    inner = torch.nn.Sequential(layer.to(DEVICE))
    return importlib.import_module(f'{package}.fully_shard').fully_shard(
        inner,
        torch.optim.SGD(inner.parameters(), lr=0),
        device_mesh=init_device_mesh(DEVICE, (Utils.world_size, 1), mesh_dim_names=('dp', 'tp')),
        dp_shard_dim='dp',
        tp_dim='tp',
        fsdp_unit_modules=[torch.nn.Linear],
        device=torch.device(DEVICE),
        **options,
    )


@pytest.mark.parametrize('package', PACKAGES)
@pytest.mark.parametrize('strategy', ['optim_grads', 'optim_grads_params'])
@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float32])
def test_the_gradient_is_the_sum_of_the_means(package, strategy, dtype):
    model, _ = shard(
        package, torch.nn.Linear(64, 64, bias=False).to(dtype), zero_dp_strategy=strategy
    )
    torch.manual_seed(1)
    inputs = torch.randint(8, (3, Utils.world_size, 64), device=DEVICE).to(dtype)
    for each in inputs:
        model(each[Utils.rank].requires_grad_()).sum().backward()
    [weight] = model.parameters()
    found = weight.grad.to_local().float()
    assert torch.equal(found, inputs.float().mean(1).sum(0).expand_as(found))
