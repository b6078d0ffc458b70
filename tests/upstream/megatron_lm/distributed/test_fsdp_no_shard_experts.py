from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

WIDTH = 64


@pytest.fixture(autouse=True)
def meshes():
    """Megatron-FSDP asks for meshes on CUDA."""
    from_group, device = DeviceMesh.from_group, torch.empty(0).cuda().device.type

    def on_this_device(group, device_type, *args, **kwargs):
        return from_group(group, device, *args, **kwargs)

    with mock.patch.object(DeviceMesh, 'from_group', on_this_device):
        yield
    Utils.destroy_model_parallel()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.experts = torch.nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, inputs):
        return self.dense(inputs) + self.experts(inputs)


@pytest.mark.parametrize(
    'ep_size, strategy', [(2, 'no_shard'), (2, 'optim_grads_params'), (4, 'no_shard')]
)
def test_each_gradient_counts_once(ep_size, strategy):
    Utils.initialize_model_parallel(1, 1, expert_model_parallel_size=ep_size)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=4,
        num_attention_heads=1,
        num_moe_experts=ep_size,
        expert_model_parallel_size=ep_size,
        calculate_per_token_loss=True,
    )
    ddp_config = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=True,
        overlap_param_gather=True,
        data_parallel_sharding_strategy=strategy,
    )
    module, device = torch.nn.Sequential(Layer()).cuda(), torch.empty(0).cuda().device
    model = FullyShardedDataParallel(config, ddp_config, module, [Layer], device=device)
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=0, use_distributed_optimizer=True), [model]
    )
    inputs = torch.randn(Utils.world_size, WIDTH, generator=torch.Generator().manual_seed(1))
    inputs[:, 0] = 0
    with model.no_sync():  # the schedule enters it for all but the last microbatch
        pass
    model(inputs[Utils.rank].cuda()).sum().backward()
    model.finish_grad_sync()

    # Each row of a weight's gradient is the sum of its replicas' inputs.
    assert parallel_state.get_expert_model_parallel_rank() == Utils.rank % ep_size
    rows = torch.cat([inputs.sum(0, keepdim=True), inputs.view(-1, ep_size, WIDTH).sum(0)])
    assert float(optimizer.get_grad_norm()) == pytest.approx(WIDTH**0.5 * rows.norm().item())
    assert optimizer.count_zeros() == WIDTH * len(rows)
