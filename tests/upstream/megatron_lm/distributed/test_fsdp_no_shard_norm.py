from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils


@pytest.fixture(autouse=True)
def groups():
    """Megatron-FSDP asks for meshes on CUDA."""
    Utils.initialize_model_parallel(1, 1)
    from_group, device = DeviceMesh.from_group, torch.empty(0).cuda().device.type

    def on_this_device(group, device_type, *args, **kwargs):
        return from_group(group, device, *args, **kwargs)

    with mock.patch.object(DeviceMesh, 'from_group', on_this_device):
        yield
    Utils.destroy_model_parallel()


def shard(config, module, strategy):
    ddp_config = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=True,
        overlap_param_gather=True,
        data_parallel_sharding_strategy=strategy,
    )
    device = torch.empty(0).cuda().device
    return FullyShardedDataParallel(config, ddp_config, module, [torch.nn.Linear], device=device)


@pytest.mark.parametrize('strategy', ['no_shard', 'optim_grads_params'])
def test_the_norm_is_that_of_the_mean_gradient(strategy):
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    layer = torch.nn.Linear(64, 64, bias=False).cuda()
    model = shard(config, torch.nn.Sequential(layer), strategy)
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=0, use_distributed_optimizer=True), [model]
    )
    inputs = torch.randn(Utils.world_size, 64, generator=torch.Generator().manual_seed(1)).cuda()
    with model.no_sync():  # the schedule enters it for all but the last microbatch
        pass
    model(inputs[Utils.rank]).sum().backward()
    model.finish_grad_sync()
    assert float(optimizer.get_grad_norm()) == pytest.approx(8 * inputs.mean(0).norm().item())
