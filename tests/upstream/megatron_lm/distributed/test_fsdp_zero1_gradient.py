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
@pytest.mark.parametrize('syncs_each', [True, False])
def test_each_microbatch_counts_once(package, syncs_each):
    model, optimizer = shard(
        package,
        torch.nn.Linear(64, 64, bias=False),
        zero_dp_strategy='optim',
        sync_model_each_microbatch=syncs_each,
    )
    torch.manual_seed(1)
    for _ in range(2):
        inputs = torch.randn(3, Utils.world_size, 64, device=DEVICE)
        losses = (model(each[Utils.rank].requires_grad_()).sum() for each in inputs)
        for index, loss in enumerate(losses):
            model.set_model_auto_sync(syncs_each or index == 2)
            loss.backward()
        [weight] = model.parameters()
        found = weight.grad.to_local()
        torch.testing.assert_close(found, inputs.mean(1).sum(0).expand_as(found))
        optimizer.step()
        optimizer.zero_grad()
