import importlib.util
import multiprocessing
import shutil
import tempfile
from unittest import mock

import pytest
import torch

from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

NAME = 'megatron.core.dist_checkpointing.strategies.filesystem_async'  # up to 0.19
WRITER = importlib.import_module(NAME) if importlib.util.find_spec(NAME) else dist_checkpointing
SIZES = 192, 70, 200, 192, 500


@pytest.fixture
def folder():
    """One for all ranks. A forked manager starts faster than the one that Megatron would spawn."""
    Utils.initialize_distributed()
    shared = [tempfile.mkdtemp() if Utils.rank == 0 else None]
    torch.distributed.broadcast_object_list(shared)
    manager = multiprocessing.get_context('fork').Manager()
    with manager, mock.patch.object(WRITER, '_results_queue', manager.Queue(), create=True):
        yield shared[0]
    Utils.destroy_model_parallel()
    if Utils.rank == 0:
        shutil.rmtree(shared[0])


def build(tp, bucket_size, scale):
    """Weights that all differ, with moments that follow from them. TP only makes DP smaller."""
    Utils.initialize_model_parallel(tp, 1)
    values = (scale * torch.arange(1.0, 1 + sum(SIZES))).split(SIZES)
    weights = torch.nn.ParameterList(each.view(2, -1).clone() for each in values).cuda()
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    ddp_config = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, bucket_size=bucket_size
    )
    settings = OptimizerConfig(
        lr=0, adam_beta1=0.5, adam_beta2=0.75, use_distributed_optimizer=True
    )
    model = DistributedDataParallel(config, ddp_config, weights)
    [optimizer] = get_megatron_optimizer(settings, [model]).chained_optimizers
    for parameter in optimizer.get_parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.optimizer.step()
    replica = (
        0,
        parallel_state.get_tensor_model_parallel_rank(),
        parallel_state.get_data_parallel_rank(),
    )
    return optimizer, {
        str(i): dist_checkpointing.ShardedTensor.from_rank_offsets(str(i), w, replica_id=replica)
        for i, w in enumerate(weights)
    }


def values_of(optimizer):
    states = [(p, optimizer.optimizer.state[p]) for p in optimizer.get_parameters()]
    return [[p.detach(), state['exp_avg'], state['exp_avg_sq']] for p, state in states]


@pytest.mark.parametrize(
    'saved_at, loaded_at, saves_memory',
    [((1, 150), (1, 150), False), ((2, 150), (1, 400), False), ((1, 300), (2, None), True)],
    ids=str,
)
def test_state_survives_a_save_and_a_load(saved_at, loaded_at, saves_memory, folder):
    metadata = {'distrib_optim_sharding_type': 'fully_reshardable'}
    metadata['distrib_optim_fully_reshardable_mem_efficient'] = saves_memory
    optimizer, model = build(*saved_at, scale=1)
    dist_checkpointing.save(optimizer.sharded_state_dict(model, metadata=metadata), folder)
    torch.distributed.barrier()

    expected = values_of(build(*loaded_at, scale=1)[0])
    optimizer, model = build(*loaded_at, scale=0)
    wanted = optimizer.sharded_state_dict(model, is_loading=True, metadata=metadata)
    loaded = dist_checkpointing.load(wanted, folder)
    for state in optimizer.optimizer.state.values():
        state.pop('step', None)  # of torch's Adam, for which this format has no place
    optimizer.load_parameter_state_from_fully_reshardable(loaded['param_state'])
    torch.testing.assert_close(values_of(optimizer), expected, rtol=0, atol=0)
