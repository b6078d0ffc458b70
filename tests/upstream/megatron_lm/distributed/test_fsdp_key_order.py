import importlib.util
import random
from argparse import Namespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from megatron.core import package_info
from tests.unit_tests.test_utilities import Utils

# Megatron-FSDP is also released on its own.
PACKAGES = [pytest.param('megatron.core.distributed.fsdp.src.megatron_fsdp', id='embedded')]
# By one of its modules, since a folder of Megatron-LM's tests has the same name.
if all(map(importlib.util.find_spec, ['megatron_fsdp', 'megatron_fsdp.uneven_dtensor'])):
    PACKAGES.append(pytest.param('megatron_fsdp', id='standalone'))
DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


def shuffled(items):
    """A dict in an order of this rank's own."""
    return dict(random.Random(Utils.rank).sample(sorted(items.items()), len(items)))


@pytest.mark.parametrize('package', PACKAGES)
class TestKeyOrder:
    def setup_method(self):
        Utils.initialize_distributed()
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
        self.offsets = []

    def dtensor(self, index):
        """A tensor whose cuts are unlike those of any other index."""
        rows = [1 + index * (rank + 1) for rank in range(Utils.world_size)]
        local = torch.zeros(rows[Utils.rank], device=DEVICE)
        tensor = DTensor.from_local(local, self.mesh, [Shard(0)], shape=(sum(rows),), stride=(1,))
        self.offsets.append((tensor, sum(rows[: Utils.rank])))
        return tensor

    def check(self, package, state):
        before = repr(list(state))
        module = importlib.import_module(f'{package}.uneven_dtensor')
        assert module.preprocess_state_dict_for_uneven_dtensor(state) is state
        assert repr(list(state)) == before
        for tensor, offset in self.offsets:
            assert tensor._local_tensor.__create_chunk_list__()[0].offsets == (offset,)

    def test_flat_dict(self, package):
        self.check(package, shuffled({f'layer{i}.weight': self.dtensor(i) for i in range(6)}))

    def test_nested_dict(self, package):
        moments = {
            i: shuffled({'mean': self.dtensor(2 * i), 'variance': self.dtensor(2 * i + 1)})
            for i in range(4)
        }
        state = {'state': shuffled(moments), 'step': 7, 'model': {'w': self.dtensor(9)}}
        order = list(state['state'])
        self.check(package, shuffled(state))
        assert list(state['state']) == order

    def test_values_that_only_look_like_dtensors(self, package):
        arguments = Namespace(device_mesh=None)
        self.check(
            package, shuffled({'args': arguments, 'a': self.dtensor(1), 'b': self.dtensor(2)})
        )

    @pytest.mark.skipif(
        package_info.MINOR >= 17, reason='from 0.17 the release itself sorts all keys by their text'
    )
    def test_keys_whose_repr_differs_between_ranks_keep_their_order(self, package):
        keys = [torch.tensor(i if Utils.rank % 2 else 9 - i) for i in range(3)]
        self.check(package, {key: self.dtensor(i) for i, key in enumerate(keys)})
