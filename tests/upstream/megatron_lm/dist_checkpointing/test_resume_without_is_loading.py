import importlib.util
import multiprocessing
import shutil
import tempfile
from unittest import mock

import pytest
import torch

from megatron.core import dist_checkpointing
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

NAME = 'megatron.core.dist_checkpointing.strategies.filesystem_async'  # up to 0.19
WRITER = importlib.import_module(NAME) if importlib.util.find_spec(NAME) else dist_checkpointing
METADATA = {'distrib_optim_sharding_type': 'dp_reshardable'}


@pytest.fixture
def folder():
    """One for all ranks. A forked manager starts faster than the one that Megatron would spawn."""
    Utils.initialize_model_parallel(1, 1)
    shared = [tempfile.mkdtemp() if Utils.rank == 0 else None]
    torch.distributed.broadcast_object_list(shared)
    manager = multiprocessing.get_context('fork').Manager()
    with manager, mock.patch.object(WRITER, '_results_queue', manager.Queue(), create=True):
        yield shared[0]
    Utils.destroy_model_parallel()
    if Utils.rank == 0:
        shutil.rmtree(shared[0])


class Adam(torch.optim.Adam):
    """It keeps its step count in the groups, as Transformer Engine's and apex's do."""

    def step(self):
        for group in self.param_groups:
            group['step'] = group.get('step', 0) + 1
            for parameter in group['params']:
                for name in ('exp_avg', 'exp_avg_sq'):
                    self.state[parameter].setdefault(name, torch.zeros_like(parameter)).add_(1)

    def __setstate__(self, state):
        torch.optim.Optimizer.__setstate__(self, state)


@pytest.fixture(autouse=True)
def as_with_transformer_engine():
    from megatron.core.optimizer import distrib_optimizer

    with mock.patch.dict(vars(distrib_optimizer), HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True):
        yield


def build():
    weights = torch.nn.ParameterList(torch.ones(16, 16) for _ in range(8)).bfloat16().cuda()
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = DistributedDataParallel(config, ddp_config, weights)
    settings = OptimizerConfig(lr=0.1, bf16=True, use_distributed_optimizer=True)
    [optimizer] = get_megatron_optimizer(settings, [model]).chained_optimizers
    optimizer.optimizer = Adam(optimizer.optimizer.param_groups)
    return optimizer


def resume(folder, steps, **options):
    trained, new = build(), build()
    for _ in range(steps):
        trained.optimizer.step()
    dist_checkpointing.save(trained.sharded_state_dict({}, metadata=METADATA), folder)
    with torch.no_grad():
        wanted = new.sharded_state_dict({}, metadata=METADATA, **options)
        new.load_state_dict(dist_checkpointing.load(wanted, folder))
    return new


def test_a_resume_that_would_drop_the_moments_is_refused(folder):
    with pytest.raises(ValueError, match='is_loading'):
        resume(folder, 3)


def test_with_is_loading_they_come_back(folder):
    states = resume(folder, 3, is_loading=True).optimizer.state.values()
    assert {value for state in states for value in state['exp_avg'].tolist()} == {3}


def test_a_checkpoint_from_before_the_first_step_has_none_to_lose(folder):
    assert resume(folder, 0).optimizer.param_groups[0].get('step', 0) == 0
