import importlib.util
import shutil
import tempfile
from unittest import mock

import pytest
import torch

from megatron.core import package_info
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None


@pytest.fixture
def folder(monkeypatch):
    """One for all ranks."""
    # No weight here is in fp8, and without Transformer Engine some releases raise in this function.
    monkeypatch.setattr(distrib_optimizer, 'quantize_param_shard', lambda *unused: None, False)
    Utils.initialize_model_parallel(1, 1)
    shared = [tempfile.mkdtemp() if Utils.rank == 0 else None]
    torch.distributed.broadcast_object_list(shared)
    yield shared[0]
    Utils.destroy_model_parallel()
    if Utils.rank == 0:
        shutil.rmtree(shared[0])


class HostAdam(torch.optim.AdamW):
    """Without Transformer Engine and apex, Megatron would take the GPU's Adam for the host's."""


@mock.patch('megatron.core.optimizer.CPUAdam', HostAdam)
@mock.patch('megatron.core.optimizer.optimizer_config.is_te_min_version', bool, create=True)
def build(value, fraction, is_precision_aware=True):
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
        use_precision_aware_optimizer=is_precision_aware,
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


@pytest.mark.parametrize('is_precision_aware', [False, True])
@pytest.mark.parametrize('fraction', [1.0, 0.5])
def test_fine_tuning_starts_from_the_loaded_weights(fraction, is_precision_aware, folder):
    try:
        weights, optimizer = build(5.0, fraction, is_precision_aware)
    except AssertionError as error:
        assert not is_precision_aware and 'precision-aware' in str(error)
        pytest.skip('this release offloads only the precision-aware optimizer')
    for weight in weights:
        weight.data.fill_(1)
    optimizer.reload_model_params()
    train(weights, optimizer, [1, -2])
    assert_as_plain_adam(optimizer, 1.0, [1, -2])


@pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')
@pytest.mark.parametrize('fraction', [1.0, 0.5])
def test_resuming_from_the_torch_format(fraction, folder):
    saved_weights, optimizer = build(1.0, fraction)
    train(saved_weights, optimizer, [1, -2, 3])
    optimizer.save_parameter_state(f'{folder}/state')
    torch.distributed.barrier()

    weights, resumed = build(5.0, fraction)
    weights.load_state_dict(saved_weights.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    resumed.load_parameter_state(f'{folder}/state')
    torch.testing.assert_close(list(weights), list(saved_weights), rtol=0, atol=0)
    train(weights, resumed, [4])
    assert_as_plain_adam(resumed, 1.0, [1, -2, 3, 4])


def copy_of(entry):
    """What a local checkpoint gives back for an entry: its value, but in other memory."""
    value = getattr(entry, 'obj', getattr(entry, 'data', entry))
    return value.clone() if torch.is_tensor(value) else value


@pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')
@pytest.mark.skipif(package_info.MINOR < 16, reason='the format takes no offloaded optimizer')
@pytest.mark.parametrize('fraction, is_precision_aware', [(1.0, True), (1.0, False), (0.5, True)])
def test_resuming_without_loading_in_place(fraction, is_precision_aware, folder):
    if not is_precision_aware and package_info.MINOR != 20:
        pytest.skip('this release raises')
    metadata = {'distrib_optim_sharding_type': 'dp_reshardable'}
    weights, optimizer = build(1.0, fraction, is_precision_aware)
    train(weights, optimizer, [1, -2, 3])
    saved = dict_list_map_outplace(copy_of, optimizer.sharded_state_dict({}, metadata=metadata))

    weights, resumed = build(5.0, fraction, is_precision_aware)
    resumed.load_state_dict(saved)
    train(weights, resumed, [4])
    assert_as_plain_adam(resumed, 1.0, [1, -2, 3, 4])


@pytest.mark.skipif(package_info.MINOR > 20, reason='this release refuses the setting')
@mock.patch('megatron.core.optimizer.CPUAdam', HostAdam)
def test_fp32_weights_without_the_distributed_optimizer(folder):
    weights = torch.nn.ParameterList([torch.full((8, 8), 5.0)]).cuda()
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), weights)
    settings = OptimizerConfig(lr=0.1, weight_decay=0, clip_grad=0)
    settings.optimizer_cpu_offload, settings.optimizer_offload_fraction = True, 1.0
    optimizer = get_megatron_optimizer(settings, [model])
    weights[0].data.fill_(1)
    optimizer.reload_model_params()
    train(weights, optimizer, [1])
    torch.testing.assert_close(weights[0].data, torch.full_like(weights[0], 0.9))
