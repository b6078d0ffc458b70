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


def route(scores, is_padding, **options):
    """One expert is every token's first choice, by that score. It has room for four."""
    model = build(
        num_moe_experts=2,
        moe_router_topk=1,
        moe_router_pre_softmax=True,
        moe_token_dispatcher_type='alltoall',
        **{'moe_expert_capacity_factor': 1.0, **options},
    )
    router = model.decoder.layers[0].mlp.router
    router.weight.data.zero_()[0, 0] = 1
    hidden = torch.zeros(4, 2, 8).cuda()
    hidden[..., 0] = torch.tensor(scores).view(4, 2)
    return router(hidden, torch.tensor(is_padding).view(4, 2).bool().cuda())


@pytest.mark.parametrize('policy', ['probs', 'position'])
@pytest.mark.parametrize('pads', [False, True])
@pytest.mark.parametrize('is_padding', [[1, 0, 1, 0, 1, 0, 1, 0], [0, 1, 0, 1, 0, 1, 1, 1]])
def test_real_tokens_that_fit_are_kept(policy, pads, is_padding):
    scores = [1.0 + each for each in is_padding]
    options = {'moe_token_drop_policy': policy, 'moe_pad_expert_input_to_capacity': pads}
    probs, routes = route(scores, is_padding, **options)
    right = [0.0 if each else torch.tensor(1.0).sigmoid().item() for each in is_padding]
    assert probs[:, 0].tolist() == pytest.approx(right)
    assert routes.sum(0).tolist() == ([4, 4] if pads else [is_padding.count(0), 0])


def test_too_many_real_tokens_are_still_dropped():
    probs, _ = route([1.0, 2, 3, 4, 5, 6, 7, 8], [0, 0, 0, 0, 0, 0, 1, 1])
    assert (probs[:, 0] > 0).tolist() == [False, False, True, True, True, True, False, False]


@pytest.mark.parametrize('factor', [None, 2.0])
def test_where_nothing_is_dropped_every_token_keeps_its_route(factor):
    _, routes = route([1.0] * 8, [0, 1] * 4, moe_expert_capacity_factor=factor)
    assert routes.sum(1).tolist() == [1] * 8
