import inspect
from types import SimpleNamespace

import pytest
import torch

from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer import multi_token_prediction as mtp
from tests.unit_tests.test_utilities import Utils

HEADS, LENGTH = 2, 16
MASKS = {
    'all': [1] * 16,
    'uneven': [0, 1, 0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 0, 1, 0, 1],
    'next to a boundary': [0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0],
}


def weights_of_targets(cp, mask, per_token):
    """The gradient of each head's loss at each place of the whole sequence."""
    Utils.initialize_model_parallel(1, 1, context_parallel_size=cp)
    group = parallel_state.get_context_parallel_group()
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    vars(config).update(mtp_num_layers=HEADS, mtp_loss_scaling_factor=0.5)
    vars(config).update(context_parallel_size=cp, calculate_per_token_loss=per_token)
    mtp.MTPLossAutoScaler.set_loss_scale(torch.ones(()).cuda())
    chunks = torch.arange(LENGTH).view(2 * cp, -1)
    own = chunks[[group.rank(), 2 * cp - 1 - group.rank()]].flatten()
    losses = torch.ones(1 + HEADS, LENGTH).cuda().requires_grad_()
    given = {
        'hidden_states': losses[:, own].reshape(-1, 1, 1),
        'labels': own.view(1, -1).cuda(),
        'loss_mask': mask[own].view(1, -1).cuda(),
        'output_layer': lambda hidden, **unused: (hidden, None),
        'compute_language_model_loss': lambda labels, logits: 1 * logits.view(1, -1),
        'config': config,
        'cp_group': group,
    }
    model = SimpleNamespace(**given, post_process=True, mtp_process=True, training=False)
    model.share_embeddings_and_output_weights = False
    given['self'] = model
    function = getattr(mtp, 'process_mtp_loss', None) or GPTModel._postprocess
    parameters = inspect.signature(function).parameters.values()
    wanted = {
        p.name: given.get(p.name) for p in parameters if p.name in given or p.default is p.empty
    }
    this = [wanted.pop('self')] if 'self' in wanted else []
    function(*this, **wanted).sum().backward()
    torch.distributed.all_reduce(losses.grad, group=group)
    assert torch.equal(losses.grad[0].cpu(), torch.ones(LENGTH)), 'the main loss was changed'
    return losses.grad[1:].cpu()


class TestMTPContextParallelLoss:
    def teardown_method(self):
        mtp.MTPLossAutoScaler.set_loss_scale(torch.tensor(1.0))
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('cp', [2, 4])
    @pytest.mark.parametrize('name', MASKS)
    def test_mean_over_the_whole_sequence(self, cp, name):
        mask = torch.tensor(MASKS[name]).float()
        targets = torch.stack([torch.cat([mask[n:], torch.zeros(n)]) for n in (1, 2)])
        expected = 0.5 / HEADS * targets / targets.sum(1, keepdim=True)
        torch.testing.assert_close(weights_of_targets(cp, mask, False) / cp, expected)

    @pytest.mark.parametrize('name', MASKS)
    def test_per_token_loss_is_as_on_one_rank(self, name):
        mask = torch.tensor(MASKS[name]).float()
        expected = weights_of_targets(1, mask, True)
        torch.testing.assert_close(weights_of_targets(2, mask, True), expected)
