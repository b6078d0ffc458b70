import pytest
import torch

from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

UNIFORM = {
    'recompute_granularity': 'full',
    'recompute_method': 'uniform',
    'recompute_num_layers': 1,
}
BLOCK = {**UNIFORM, 'recompute_method': 'block'}
SELECTIVE = {'recompute_granularity': 'selective', 'recompute_modules': ['mlp']}


def make_model(trains, add_bias_linear=False, **recompute):
    """Only the parameters whose names contain `trains` do."""
    if recompute.keys() - TransformerConfig.__dataclass_fields__.keys():
        pytest.skip('this release cannot recompute that')
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=8,
        num_attention_heads=2,
        add_bias_linear=add_bias_linear,
        hidden_dropout=0,
        attention_dropout=0,
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        **recompute,
    )
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    model = GPTModel(config, get_gpt_layer_local_spec(), 8, 4, pre_process=first, post_process=last)
    model.model_type = ModelType.encoder_or_decoder
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains in name)
    return model.cuda()


def inputs():
    tokens = torch.arange(4).view(1, 4).cuda()
    return tokens, tokens, torch.ones(1, 1, 4, 4).triu(1).bool().cuda()


def gradients(model):
    get_forward_backward_func()(
        forward_step_func=lambda data, model: (model(*inputs()), lambda x: (x.square().sum(), {})),
        data_iterator=None,
        model=model,
        num_microbatches=2,
        seq_length=4,
        micro_batch_size=1,
    )
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert all(grad is not None for grad in found.values()), 'a layer got no gradient'
    return found


class TestFrozenInputRecompute:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize(
        'pp, trains, recompute',
        [
            (1, 'linear_fc', UNIFORM),
            (1, 'layers.2.mlp', {**UNIFORM, 'recompute_num_layers': 2}),
            (1, 'linear_qkv', BLOCK),
            (1, 'linear_fc', SELECTIVE),
            (2, 'linear_fc', UNIFORM),
        ],
    )
    def test_same_gradients_as_without_recompute(self, pp, trains, recompute):
        Utils.initialize_model_parallel(1, pp)
        found = gradients(make_model(trains, **recompute))
        torch.testing.assert_close(found, gradients(make_model(trains)), rtol=1e-5, atol=1e-8)

    @pytest.mark.parametrize('trains', ['linear_fc', 'linear_fc1.weight', ''])
    def test_recomputed_mlp_that_returns_its_bias(self, trains):
        Utils.initialize_model_parallel(1, 1)
        model = make_model(trains, add_bias_linear=True, **SELECTIVE)
        model(*inputs())
        assert all(p.is_leaf for p in model.parameters()), 'the backward pass would hang'
        expected = gradients(make_model(trains, add_bias_linear=True))
        torch.testing.assert_close(gradients(model), expected, rtol=1e-5, atol=1e-7)

    def test_frozen_block_gains_no_backward_pass(self):
        Utils.initialize_model_parallel(1, 1)
        model, calls = make_model('output_layer', **UNIFORM), []
        model.decoder.layers[0].register_forward_hook(lambda *args: calls.append(1))
        assert list(gradients(model)) == ['output_layer.weight']
        assert len(calls) == 2  # once for each microbatch

    def test_trainers_own_workaround_keeps_its_bits_and_its_input(self):
        Utils.initialize_model_parallel(1, 1)
        model, marked = make_model('linear_fc', **UNIFORM), []

        def needing_grad(module, args, output):
            marked.append(output.detach().requires_grad_())
            return marked[-1]

        model.embedding.register_forward_hook(needing_grad)
        expected = gradients(make_model('linear_fc', **UNIFORM))
        torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)
        assert all(each.grad is not None for each in marked)
