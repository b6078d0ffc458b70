import importlib.util
import inspect

import pytest
import torch
import torch.nn.functional as F

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.T5.t5_model import T5LMHead
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

HAVE_TE = importlib.util.find_spec('transformer_engine') is not None
needs_te = pytest.mark.skipif(not HAVE_TE, reason='needs Transformer Engine')
VOCAB = 16


def make_config(tp, **options):
    Utils.initialize_model_parallel(tp, 1)
    torch.manual_seed(1)
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(1)
    return TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=4,
        tensor_model_parallel_size=tp,
        use_cpu_initialization=True,
        init_method_std=0.5,
        **options,
    )


def with_torch_norms(model):
    """Where Transformer Engine or apex is installed, even the local spec gets their norms."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if name.endswith('layernorm') and hasattr(child, 'weight'):
                setattr(parent, name, torch.nn.LayerNorm(child.weight.shape))
    return model.cuda()


def make_gpt(tp, parallel_output, **options):
    config, spec = make_config(tp, **options), get_gpt_layer_local_spec()
    return with_torch_norms(
        GPTModel(config, spec, VOCAB, 8, parallel_output=parallel_output)
    ).eval()


def loss_and_grads(model, loss):
    model.zero_grad(set_to_none=True)
    loss.backward(torch.ones_like(loss))
    return loss.detach(), {name: p.grad for name, p in model.named_parameters()}


def check_against_torch(model, batch=2, length=8, **options):
    tokens, labels = torch.randint(VOCAB, (2, batch, length)).cuda()
    positions = torch.arange(length).expand(batch, -1).cuda()
    mask = torch.ones(1, 1, length, length).triu(1).bool().cuda()
    logits = model(tokens, positions, mask, **options)
    if logits.size(-1) < VOCAB:
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits)
    expected = F.cross_entropy(logits.transpose(1, 2), labels, reduction='none')
    expected = loss_and_grads(model, expected)
    actual = loss_and_grads(model, model(tokens, positions, mask, labels=labels, **options))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


class Adapter(torch.nn.Module):
    """As LoRA libraries put around a layer, with a sharded layer of its own."""

    def __init__(self, layer, rank):
        super().__init__()
        self.linear_in = tensor_parallel.ColumnParallelLinear(
            16, rank, config=layer.config, init_method=torch.nn.init.ones_, bias=False
        ).requires_grad_(False)
        self.to_wrap, self.gather_output = layer, layer.gather_output

    def forward(self, *args, **kwargs):
        return self.to_wrap(*args, **kwargs)


class TestGatheredLogitsLoss:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('tp, parallel_output', [(1, True), (2, True), (2, False), (4, False)])
    def test_matches_torch(self, tp, parallel_output):
        check_against_torch(make_gpt(tp, parallel_output))

    @pytest.mark.parametrize('parallel_output', [False, True])
    def test_adapter_around_the_output_layer(self, parallel_output):
        model = make_gpt(2, parallel_output)
        # Its own layer is as wide as a slice of the vocabulary, and must not be taken for the head.
        model.output_layer = Adapter(model.output_layer, rank=VOCAB // 2).cuda()
        check_against_torch(model)

    def test_one_token(self):
        check_against_torch(make_gpt(2, parallel_output=False), batch=1, length=1)

    @needs_te
    @pytest.mark.skipif(
        not hasattr(TransformerConfig, 'cross_entropy_fusion_impl'), reason='not in this release'
    )
    @pytest.mark.parametrize('parallel_output', [False, True])
    def test_transformer_engines_loss(self, parallel_output):
        fused = {'cross_entropy_loss_fusion': True, 'cross_entropy_fusion_impl': 'te'}
        check_against_torch(make_gpt(2, parallel_output, **fused), batch=1, length=2)

    def test_fused_loss(self):
        model = make_gpt(2, parallel_output=False, cross_entropy_loss_fusion=True)
        logits, labels = torch.randn(3, 2, VOCAB).cuda(), torch.randint(VOCAB, (2, 3)).cuda()
        expected = F.cross_entropy(logits.permute(1, 2, 0), labels, reduction='none')
        torch.testing.assert_close(model.compute_language_model_loss(labels, logits), expected)

    @pytest.mark.skipif(
        'runtime_gather_output' not in inspect.signature(GPTModel.forward).parameters,
        reason='this release has no runtime_gather_output',
    )
    @pytest.mark.parametrize('gather', [False, True])
    def test_runtime_gather_output(self, gather):
        check_against_torch(make_gpt(2, parallel_output=not gather), runtime_gather_output=gather)
        check_against_torch(make_gpt(2, parallel_output=gather), runtime_gather_output=gather)

    def test_t5_head(self):
        config = make_config(2)
        model = LanguageModule(config)
        model.vocab_size = VOCAB
        model.lm_head = T5LMHead(config, parallel_output=False, vocab_size=VOCAB).cuda()
        weight = torch.randn(2, VOCAB // 2, 16)[parallel_state.get_tensor_model_parallel_rank()]
        logits = model.lm_head(torch.randn(3, 2, 16).cuda(), weight.cuda())
        labels = torch.randint(VOCAB, (2, 3)).cuda()
        expected = F.cross_entropy(logits.permute(1, 2, 0), labels, reduction='none')
        torch.testing.assert_close(model.compute_language_model_loss(labels, logits), expected)
