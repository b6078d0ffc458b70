import pytest
import torch

from megatron.core import parallel_state
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler
from tests.unit_tests.test_utilities import Utils

# For each of two CP ranks: its targets, and its tokens of the main loss.
LAYOUTS = {
    'uneven': ([[1, 0, 0, 0], [1, 1, 0, 1]], [2, 3]),
    'no target': ([[0, 0, 0, 0], [1, 1, 0, 1]], [2, 3]),
    'no main token': ([[0, 0, 0, 1], [1, 1, 0, 1]], [0, 5]),
    'even': ([[1, 1, 1, 0], [1, 1, 0, 1]], [4, 4]),
}


def weights_of_the_targets(mask, normalise):
    """Every target's loss is exactly 0, so only the mask can tell the targets."""
    losses = torch.zeros(1, 4).cuda().requires_grad_()
    MTPLossAutoScaler.set_loss_scale(torch.ones(()).cuda())
    hidden = torch.ones(1).cuda().requires_grad_()
    MTPLossAutoScaler.apply(hidden, normalise(0.1 * (mask * losses))).backward()
    return losses.grad


@pytest.mark.parametrize('layout', LAYOUTS)
class TestMTPOwnLoss:
    @pytest.fixture(autouse=True)
    def counts(self, layout):
        Utils.initialize_model_parallel(1, 1, context_parallel_size=2)
        masks, main_tokens = (torch.tensor(each).float().cuda() for each in LAYOUTS[layout])
        rank = parallel_state.get_context_parallel_rank()
        self.mask, self.own, self.total = masks[rank, None], masks[rank].sum(), masks.sum()
        self.own_main, self.total_main = main_tokens[rank], main_tokens.sum()
        yield
        Utils.destroy_model_parallel()

    def test_a_mean_over_own_targets(self):
        found = weights_of_the_targets(self.mask, lambda loss: loss / self.own.clamp(min=1))
        torch.testing.assert_close(found, 0.1 * self.mask * 2 / self.total)

    def test_per_token_loss(self):
        ratio = self.own_main / self.own.clamp(min=1)
        found = weights_of_the_targets(self.mask, lambda loss: loss * ratio)
        torch.testing.assert_close(found, 0.1 * self.mask * self.total_main / self.total)

    def test_copies_that_are_right_keep_their_bits(self):
        ratio, mean = self.total_main / self.total, self.total / 2
        for normalise in (lambda loss: loss, lambda loss: loss * ratio, lambda loss: loss / mean):
            right = normalise(torch.ones_like(self.mask)) * 0.1 * self.mask
            assert torch.equal(weights_of_the_targets(self.mask, normalise), right)
