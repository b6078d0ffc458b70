import pytest
import torch

from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from tests.unit_tests.test_utilities import Utils

vars(moe_utils).setdefault('te_general_gemm', None)  # Some releases need the name even without TE.


@pytest.fixture(autouse=True)
def groups():
    Utils.initialize_model_parallel(1, 1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    yield
    Utils.destroy_model_parallel()


def build(**options):
    torch.manual_seed(1)
    usual = {'num_layers': 1, 'hidden_size': 8, 'num_attention_heads': 2, 'num_moe_experts': 4}
    quiet = {'hidden_dropout': 0, 'attention_dropout': 0, 'add_bias_linear': False}
    config = TransformerConfig(
        **{**usual, **quiet, **options}, use_cpu_initialization=True, init_method_std=0.5
    )
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    mtp = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    return GPTModel(config, spec, 16, 8, mtp_block_spec=mtp or None).cuda()


def run(model, **inputs):
    tokens = torch.arange(16).view(2, 8).cuda()
    future = torch.ones(1, 1, 8, 8).triu(1).bool().cuda()
    return model(tokens, tokens % 8, future, labels=tokens, **inputs)


SELECTIVE = {'recompute_granularity': 'selective', 'recompute_modules': ['moe']}
FULL = {'recompute_granularity': 'full', 'recompute_method': 'uniform', 'recompute_num_layers': 1}


def gradient(chunks, padding_mask=None, **options):
    """The router's, from its auxiliary losses alone."""
    moe_utils.MoEAuxLossAutoScaler.set_loss_scale(torch.ones(()).cuda())
    model = build(mlp_chunks_for_training=chunks, **options)
    (0 * run(model, padding_mask=padding_mask)).sum().backward()
    return model.decoder.layers[0].mlp.router.weight.grad


@pytest.mark.parametrize('chunks', [4, 3])
@pytest.mark.parametrize('options', [{}, SELECTIVE, FULL, {'calculate_per_token_loss': True}])
def test_the_z_loss_is_that_of_the_whole_row(chunks, options):
    found, right = (gradient(n, moe_z_loss_coeff=1.0, **options) for n in (chunks, 1))
    torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-5)


def test_padding_has_no_share():
    mask = (torch.arange(8) >= torch.tensor([[3], [5]])).cuda()
    found, right = (gradient(n, mask, moe_z_loss_coeff=1.0) for n in (4, 1))
    torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize('kind', ['aux_loss', 'seq_aux_loss'])
def test_a_balancing_loss_is_the_mean_over_the_chunks(kind):
    options = {'moe_router_load_balancing_type': kind, 'moe_aux_loss_coeff': 1.0}
    layer = build(mlp_chunks_for_training=4, **options).decoder.layers[0]
    hidden = torch.randn(8, 2, 8).cuda()
    output = layer._forward_mlp(hidden)
    [found] = torch.autograd.grad((0 * output).sum(), layer.mlp.router.weight)
    alone = [layer.mlp(chunk)[0] for chunk in layer.pre_mlp_layernorm(hidden).chunk(4)]
    [total] = torch.autograd.grad((0 * torch.cat(alone)).sum(), layer.mlp.router.weight)
    torch.testing.assert_close(found, total / 4)
