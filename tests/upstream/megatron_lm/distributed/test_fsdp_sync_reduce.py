import importlib.util
from contextlib import nullcontext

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
@pytest.mark.parametrize('strategy', ['no_shard', 'optim'])
@pytest.mark.parametrize('uses_no_sync', [False, True])
@pytest.mark.parametrize('sums', [False, True])
def test_gradients_are_reduced_once_without_overlap(package, strategy, uses_no_sync, sums):
    model, optimizer = shard(
        package,
        torch.nn.Linear(64, 64, bias=False).bfloat16(),
        zero_dp_strategy=strategy,
        overlap_grad_reduce=False,
        calculate_per_token_loss=sums,
    )
    model.set_model_auto_sync(False)
    inputs = torch.full((64,), Utils.rank + 1, dtype=torch.bfloat16, device=DEVICE)
    total = sum(range(1, Utils.world_size + 1))
    for _ in range(2):
        with model.no_sync() if uses_no_sync else nullcontext():
            model(inputs.clone().requires_grad_()).sum().backward()
        model(inputs.clone().requires_grad_()).sum().backward()
        model.finish_grad_sync()
        [weight] = model.parameters()
        found = weight.grad.to_local()
        expected = 2 * total / (1 if sums else Utils.world_size)
        torch.testing.assert_close(found, torch.full_like(found, expected))
        optimizer.zero_grad()
