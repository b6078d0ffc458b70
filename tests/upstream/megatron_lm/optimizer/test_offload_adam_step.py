import importlib.util
import multiprocessing
import shutil
import tempfile
from unittest import mock

import pytest
import torch

from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None
NAME = 'megatron.core.dist_checkpointing.strategies.filesystem_async'  # up to 0.19
WRITER = importlib.import_module(NAME) if importlib.util.find_spec(NAME) else dist_checkpointing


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


class HostAdam(torch.optim.AdamW):
    """Without Transformer Engine and apex, Megatron would take the GPU's Adam for the host's."""


@mock.patch('megatron.core.optimizer.CPUAdam', HostAdam)
@mock.patch('megatron.core.optimizer.optimizer_config.is_te_min_version', bool, create=True)
def build(value, fraction):
    """Each rank gets a part of several parameters. Transformer Engine need not be there."""
    weights = torch.nn.ParameterList(torch.full((8, 8), value) for _ in range(32)).bfloat16().cuda()
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    settings = OptimizerConfig(
        lr=0.1,
        weight_decay=0,
        clip_grad=0,
        bf16=True,
        use_distributed_optimizer=True,
        use_precision_aware_optimizer=True,
        optimizer_cpu_offload=True,
        optimizer_offload_fraction=fraction,
    )
    model = DistributedDataParallel(config, ddp_config, weights)
    return weights, get_megatron_optimizer(settings, [model])


def train(weights, optimizer, gradients):
    for gradient in gradients:
        for weight in weights:
            weight.main_grad.fill_(gradient)
        optimizer.step()


def assert_as_plain_adam(optimizer, start, gradients):
    plain = torch.tensor(start, requires_grad=True)
    adam = torch.optim.AdamW([plain], lr=0.1, weight_decay=0)
    for gradient in gradients:
        plain.grad = torch.tensor(float(gradient))
        adam.step()
    found = torch.cat([each.cpu() for each in optimizer.optimizer.param_to_inner_param.values()])
    torch.testing.assert_close(found, plain.detach().expand_as(found))


def sharded(weights):
    replica = 0, 0, parallel_state.get_data_parallel_rank()
    return {
        str(i): dist_checkpointing.ShardedTensor.from_rank_offsets(str(i), w, replica_id=replica)
        for i, w in enumerate(weights)
    }


def count_as_fused_adam(optimizer, *unused):
    for group in optimizer.param_groups:
        group['step'] = group.get('step', 0) + 1


def test_a_count_in_the_gpus_groups_advances_after_loading(folder):
    weights, optimizer = build(1.0, 0.5)
    train(weights, optimizer, [1])
    saved = optimizer.state_dict()
    for group in saved['optimizer']['param_groups']:
        group['step'] = 100
    optimizer.load_state_dict(saved)
    on_gpu = optimizer.optimizer.gpu_optimizer
    if isinstance(on_gpu, torch.optim.AdamW):  # without Transformer Engine and apex
        on_gpu.register_step_pre_hook(count_as_fused_adam)
    train(weights, optimizer, [1, 1])
    assert int(on_gpu.param_groups[0]['step']) == 102


@pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')
@pytest.mark.parametrize('fraction', [0.5, 1.0])
def test_the_counts_go_on_after_loading(fraction, folder):
    weights, optimizer = build(1.0, fraction)
    train(weights, optimizer, [1, -2, 3])
    optimizer.load_state_dict(optimizer.state_dict())
    train(weights, optimizer, [4, -1, 2])
    assert_as_plain_adam(optimizer, 1.0, [1, -2, 3, 4, -1, 2])


@pytest.mark.parametrize('fraction', [1.0, 0.5, 0.0])
@pytest.mark.parametrize('sharding', ['dp_reshardable', 'fully_reshardable'])
def test_resuming_from_a_distributed_checkpoint(sharding, fraction, folder, monkeypatch):
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')  # the groups name a class
    if not hasattr(distrib_optimizer, 'log_single_rank'):
        pytest.skip('before 0.16 these formats do not take an offloaded optimizer')
    metadata = {'distrib_optim_sharding_type': sharding}
    weights, optimizer = build(1.0, fraction)
    train(weights, optimizer, [1, -2, 3])
    dist_checkpointing.save(
        optimizer.sharded_state_dict(sharded(weights), metadata=metadata), folder
    )
    torch.distributed.barrier()

    weights, resumed = build(5.0, fraction)
    if not HAVE_TE:  # then Megatron cannot make a template before the first step
        train(weights, resumed, [0])
    template = resumed.sharded_state_dict(sharded(weights), is_loading=True, metadata=metadata)
    resumed.load_state_dict(dist_checkpointing.load(template, folder))
    train(weights, resumed, [4, -1])
    assert_as_plain_adam(resumed, 1.0, [1, -2, 3, 4, -1])
