import importlib.util
import inspect
import os
import subprocess
import sys

import pytest
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401

from megatron.core import parallel_state
from tests.unit_tests.test_utilities import Utils

ARGUMENTS = inspect.signature(parallel_state.initialize_model_parallel).parameters
needs_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason='needs a CUDA build of torch')


@needs_nccl
def test_real_backend_keeps_its_options():
    Utils.initialize_distributed()
    assert parallel_state.get_nccl_options('tp', {'tp': {'max_ctas': 8}}).config.max_ctas == 8


@needs_nccl
@pytest.mark.skipif(not hasattr(parallel_state, 'create_group'), reason='not in this release')
def test_fake_subgroup_of_a_real_world():
    Utils.initialize_distributed()
    ranks, options = list(range(Utils.world_size)), dist.ProcessGroupNCCL.Options()
    group = parallel_state.create_group(ranks, backend='fake', pg_options=options)
    assert group.size() == Utils.world_size


def test_fake_worlds_in_another_process():
    """They need the default group for themselves, and a real world cannot be started twice."""
    Utils.initialize_distributed()
    outcome = [None]
    if Utils.rank == 0:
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
                'TestFakeWorld',
            ],
            env={**os.environ, 'FAKE_WORLDS': '1'},
            capture_output=True,
            text=True,
        )
        outcome = [(done.returncode, done.stdout)]
    dist.broadcast_object_list(outcome)
    [(code, output)] = outcome
    assert code == 0 and ' passed' in output, output


@pytest.mark.parametrize('backend', ['fake', 'cpu:fake,cuda:fake'])
class TestFakeWorld:
    __test__ = 'FAKE_WORLDS' in os.environ

    @pytest.fixture(autouse=True)
    def fake_world(self, backend):
        dist.init_process_group(backend, store=dist.HashStore(), rank=3, world_size=4)
        yield
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()

    def check_groups(self, **options):
        parallel_state.initialize_model_parallel(2, 2, **options)
        tp_group = parallel_state.get_tensor_model_parallel_group()
        pp_group = parallel_state.get_pipeline_model_parallel_group()
        assert dist.get_process_group_ranks(tp_group) == [2, 3]
        assert dist.get_process_group_ranks(pp_group) == [1, 3]

    @pytest.mark.skipif(
        'high_priority_stream_groups' not in ARGUMENTS, reason='not in this release'
    )
    @pytest.mark.parametrize('groups', [['tp'], ['pp', 'dp', 'dp_cp', 'cp', 'ep', 'embd']])
    def test_high_priority_streams(self, groups):
        self.check_groups(high_priority_stream_groups=groups)

    def test_configuration_file(self, tmp_path):
        path = tmp_path / 'nccl.yaml'
        path.write_text('tp: {max_ctas: 8}\npp: {min_ctas: 2}\n')
        self.check_groups(nccl_communicator_config_path=str(path))

    @needs_nccl
    @pytest.mark.skipif(
        not importlib.util.find_spec('megatron.core.hyper_comm_grid'), reason='not in this release'
    )
    def test_hyper_comm_grid(self, monkeypatch):
        from megatron.core.hyper_comm_grid import HyperCommGrid

        monkeypatch.setenv('WORLD_SIZE', '4')
        grid = HyperCommGrid([2, 2], ['tp', 'dp'])
        group = grid.create_pg('tp', pg_options=dist.ProcessGroupNCCL.Options())
        assert dist.get_process_group_ranks(group) == [2, 3]
