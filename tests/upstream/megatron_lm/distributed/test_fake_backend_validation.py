import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.unit_tests.test_utilities import Utils

# Megatron-FSDP is also released on its own.
PACKAGES = [pytest.param('megatron.core.distributed.fsdp.src.megatron_fsdp', id='embedded')]
# By one of its modules, since a folder of Megatron-LM's tests has the same name.
if all(map(importlib.util.find_spec, ['megatron_fsdp', 'megatron_fsdp.uneven_dtensor'])):
    PACKAGES.append(pytest.param('megatron_fsdp', id='standalone'))
DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


def validate(package, mesh, local_rows, rows, placements=None):
    local = torch.zeros(local_rows, 3, device=DEVICE)
    placements = placements or [Shard(0)]
    dtensor = DTensor.from_local(local, mesh, placements, shape=(rows, 3), stride=(3, 1))
    importlib.import_module(f'{package}.uneven_dtensor').validate_uneven_dtensor(dtensor)
    return dtensor


@pytest.mark.parametrize('package', PACKAGES)
class TestRealWorld:
    def setup_method(self):
        Utils.initialize_distributed()

    def test_real_backend_stays_strict(self, package):
        mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
        rows = sum(range(1, Utils.world_size + 1))
        validate(package, mesh, Utils.rank + 1, rows)
        with pytest.raises(AssertionError, match='boundary check failed'):
            validate(package, mesh, Utils.rank + 1, rows + 1)

    def test_fake_subgroup(self, package):
        mesh = DeviceMesh.from_group(dist.new_group(backend='fake'), DEVICE)
        passed = validate(package, mesh, Utils.rank + 1, sum(range(1, Utils.world_size + 1)))
        assert passed.to_local().shape == (Utils.rank + 1, 3)

    def test_real_shards_next_to_fake_replicas_stay_strict(self, package):
        alone, _ = dist.new_subgroups(1, backend='fake')
        ranks, names = torch.arange(Utils.world_size).view(1, -1), ('replicas', 'shards')
        mesh = DeviceMesh.from_group([alone, dist.group.WORLD], DEVICE, ranks, mesh_dim_names=names)
        with pytest.raises(AssertionError, match='boundary check failed'):
            validate(package, mesh, 1, Utils.world_size + 1, [Replicate(), Shard(0)])


@pytest.mark.parametrize('name', [package.id for package in PACKAGES])
def test_fake_worlds_in_another_process(name):
    """They need the default group for themselves, and a real world cannot be started twice."""
    Utils.initialize_distributed()
    outcome = [None]
    if Utils.rank == 0:
        chosen = f'TestFakeWorld and {name}'
        done = subprocess.run(
            [
                sys.executable,
                '-m',
                'pytest',
                '-qx',
                '-p',
                'no:cacheprovider',
                __file__,
                '-k',
                chosen,
            ],
            env={**os.environ, 'FAKE_WORLDS': '1'},
            capture_output=True,
            text=True,
        )
        outcome = [(done.returncode, done.stdout)]
    dist.broadcast_object_list(outcome)
    [(code, output)] = outcome
    assert code == 0 and ' passed' in output, output


@pytest.mark.parametrize('package', PACKAGES)
@pytest.mark.parametrize('backend', ['fake', 'cpu:fake,cuda:fake'])
@pytest.mark.parametrize('rank', range(4))
class TestFakeWorld:
    __test__ = 'FAKE_WORLDS' in os.environ

    @pytest.fixture(autouse=True)
    def fake_world(self, backend, rank):
        dist.init_process_group(backend, store=FakeStore(), rank=rank, world_size=4)
        yield
        dist.destroy_process_group()

    @pytest.mark.parametrize('rows', [(2, 2, 2, 2), (2, 2, 2, 4), (0, 5, 0, 1)])
    def test_every_rank_passes(self, package, rank, rows):
        validate(package, DeviceMesh.from_group(dist.group.WORLD, DEVICE), rows[rank], sum(rows))

    def test_fully_shard(self, package):
        fully_shard = importlib.import_module(f'{package}.fully_shard').fully_shard
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3)).to(DEVICE)
        shapes = [p.shape for p in model.parameters()]
        model, _ = fully_shard(
            model,
            torch.optim.SGD(model.parameters(), lr=1),
            device_mesh=init_device_mesh(DEVICE, (4, 1), mesh_dim_names=('dp', 'tp')),
            dp_shard_dim='dp',
            tp_dim='tp',
            fsdp_unit_modules=[torch.nn.Linear],
            device=torch.device(DEVICE),
        )
        assert [p.shape for p in model.parameters()] == shapes
        assert all(isinstance(p, DTensor) for p in model.parameters())
