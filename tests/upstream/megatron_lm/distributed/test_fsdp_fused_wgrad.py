import contextlib
import importlib.util
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from megatron.core import package_info, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import is_te_min_version
from tests.unit_tests.test_utilities import Utils

# Older ones do not know where Megatron-FSDP keeps a gradient.
HAVE_TE = importlib.util.find_spec('transformer_engine') is not None and is_te_min_version('2.10.0')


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


def shard(config, module, strategy, units=None):
    ddp_config = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=True,
        overlap_param_gather=True,
        data_parallel_sharding_strategy=strategy,
    )
    device = torch.empty(0).cuda().device
    return FullyShardedDataParallel(config, ddp_config, module, units, device=device)


def build(is_fused, is_tied, mtp_layers, with_te):
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=2,
        hidden_dropout=0,
        attention_dropout=0,
        mtp_num_layers=mtp_layers,
        mtp_loss_scaling_factor=0.1,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=is_fused and with_te,
    )
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=with_te)
    mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, with_te) if mtp_layers else None
    model = GPTModel(
        config, spec, 32, 8, share_embeddings_and_output_weights=is_tied, mtp_block_spec=mtp
    )
    model.output_layer.gradient_accumulation_fusion = is_fused  # FSDP's branch needs no apex
    for module in model.modules():
        if hasattr(module, 'mask_func'):  # Before 0.16, FSDP refuses the one that works in place.
            module.mask_func = lambda scores, mask: scores.masked_fill(mask, -1e4)
    return model.cuda()


def gradients(strategy, microbatches, is_fused, is_tied=False, mtp_layers=None, with_te=False):
    inner = build(is_fused, is_tied, mtp_layers, with_te)
    model = shard(inner.config, inner, strategy)
    generator = torch.Generator().manual_seed(Utils.rank)
    future = torch.ones(1, 1, 8, 8).triu(1).bool().cuda()
    model.zero_grad_buffer()
    for index in range(microbatches):
        tokens = torch.randint(32, (2, 8), generator=generator).cuda()
        with model.no_sync() if index < microbatches - 1 else contextlib.nullcontext():
            model(tokens, tokens % 8, future, labels=tokens).sum().backward()
    model.finish_grad_sync()
    found = [each.grad.to_local().clone() for each in model.parameters() if each.grad is not None]
    return found, inner.output_layer.gradient_accumulation_fusion


@pytest.mark.parametrize(
    'strategy, microbatches, model',
    [
        ('no_shard', 2, {}),
        ('optim', 3, {}),
        ('optim_grads_params', 2, {'mtp_layers': 1}),
        ('optim_grads_params', 1, {'is_tied': True}),
        *([('optim', 2, {'with_te': True}), ('no_shard', 2, {'with_te': True})] * HAVE_TE),
    ],
)
def test_the_gradients_are_those_without_the_fusion(strategy, microbatches, model):
    right, _ = gradients(strategy, microbatches, False, **model)
    found, _ = gradients(strategy, microbatches, True, **model)
    torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-5)


def test_an_expert_without_replicas():
    if (package_info.MAJOR, package_info.MINOR) < (0, 16):
        pytest.skip('Megatron-FSDP has no expert parallelism in this release.')
    size = Utils.world_size
    Utils.initialize_model_parallel(1, 1, expert_model_parallel_size=size)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=2,
        num_moe_experts=size,
        expert_model_parallel_size=size,
        calculate_per_token_loss=True,
        use_cpu_initialization=True,
    )
    expert = tensor_parallel.ColumnParallelLinear(
        32, 32, config=config, init_method=config.init_method, bias=False, is_expert=True
    )
    expert.gradient_accumulation_fusion = True
    layer = torch.nn.Sequential(OrderedDict(dense=torch.nn.LayerNorm(32), experts=expert))
    model = shard(config, torch.nn.Sequential(layer).cuda(), 'optim_grads_params', [type(expert)])
    inputs = torch.randn(2, 3, 1, 32, generator=torch.Generator().manual_seed(1)).cuda()
    model.zero_grad_buffer()
    with model.no_sync():
        model(inputs[0])[0].sum().backward()
    model(inputs[1])[0].sum().backward()
    model.finish_grad_sync()
    right = torch.nn.functional.layer_norm(inputs, [32]).sum((0, 1, 2)).expand(32, 32)
    torch.testing.assert_close(expert.weight.grad.to_local(), right, rtol=1e-4, atol=1e-5)


def test_a_weight_that_is_used_once_keeps_the_fusion():
    right, _ = gradients('optim_grads_params', 2, False)
    found, is_fused = gradients('optim_grads_params', 2, True)
    torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-5)
    assert is_fused
