import copy
import functools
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

OPTIMIZERS = {
    'Adam': functools.partial(torch.optim.Adam, lr=0.1),
    'AdamW': functools.partial(torch.optim.AdamW, lr=0.1, weight_decay=0.5),
    'SGD': functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.5),
}


@pytest.mark.parametrize('package', PACKAGES)
class TestFirstStep:
    def setup_method(self):
        Utils.initialize_distributed()

    @pytest.mark.parametrize('name', OPTIMIZERS)
    @pytest.mark.parametrize('first_lr', [0.1, 0.0], ids=['constant', 'warm-up'])
    def test_same_steps_as_plain_torch(self, package, name, first_lr):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)).to(DEVICE)
        plain, inputs = copy.deepcopy(model), torch.eye(8, device=DEVICE).requires_grad_()
        model, optimizer = importlib.import_module(f'{package}.fully_shard').fully_shard(
            model,
            OPTIMIZERS[name](model.parameters(), lr=first_lr),
            device_mesh=init_device_mesh(
                DEVICE, (Utils.world_size, 1), mesh_dim_names=('dp', 'tp')
            ),
            dp_shard_dim='dp',
            tp_dim='tp',
            fsdp_unit_modules=[torch.nn.Linear],
            device=torch.device(DEVICE),
        )
        assert optimizer.param_groups[0]['lr'] == first_lr
        optimizer.param_groups[0]['lr'] = 0.1
        plain_optimizer = OPTIMIZERS[name](plain.parameters())
        for _ in range(3):
            outputs = model(inputs), plain(inputs)
            torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-4)
            for output, each in zip(outputs, (optimizer, plain_optimizer)):
                (output - 2).square().sum().backward()
                each.step()
                each.zero_grad()
