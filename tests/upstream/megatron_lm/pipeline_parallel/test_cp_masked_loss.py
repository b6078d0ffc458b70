from types import SimpleNamespace

import pytest
import torch

from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from tests.unit_tests.test_utilities import Utils

VALUES = torch.linspace(0.1, 9.7, 24).view(2, 12)  # two microbatches


def gradient(cp, masks, sums_by_itself=False, **fields):
    """This rank's gradient for each token's loss, and the counts that the loss function gave."""
    Utils.initialize_model_parallel(1, 1, context_parallel_size=cp)
    config = TransformerConfig(
        num_layers=1, hidden_size=4, num_attention_heads=1, context_parallel_size=cp, **fields
    )
    rank = parallel_state.get_context_parallel_rank()
    weights = torch.ones(2, 12).cuda().requires_grad_()
    is_own = torch.arange(12) // (12 // cp) == rank

    def forward_step(data, model):
        index = next(data)
        mask = (masks[index] * is_own).cuda()

        def loss_func(losses):
            count = masks[index].sum().cuda() if sums_by_itself else mask.sum()
            return (losses * mask).sum() * (cp if sums_by_itself else 1), count.int(), {}

        return weights[index] * VALUES[index].cuda(), loss_func

    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(range(2)),
        model=SimpleNamespace(
            config=config, model_type=ModelType.encoder_or_decoder, set_input_tensor=id
        ),
        num_microbatches=2,
        seq_length=12,
        micro_batch_size=1,
    )
    torch.distributed.all_reduce(weights.grad, group=parallel_state.get_context_parallel_group())
    return weights.grad.cpu()


UNEVEN = torch.tensor([[1, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 1]])


class TestContextParallelMaskedLoss:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('cp', [1, 2, 4])
    @pytest.mark.parametrize('sums_by_itself', [False, True])
    def test_each_token_of_a_microbatch_has_the_same_weight(self, cp, sums_by_itself):
        expected = VALUES * UNEVEN / UNEVEN.sum(1, keepdim=True) / 2
        torch.testing.assert_close(gradient(cp, UNEVEN, sums_by_itself) / cp, expected)

    def test_rank_without_a_token(self):
        masks = torch.tensor([[1, 1, 1] + [0] * 9, [0] * 11 + [1]])
        expected = VALUES * masks / masks.sum(1, keepdim=True) / 2
        torch.testing.assert_close(gradient(4, masks) / 4, expected)

    def test_equal_counts_keep_every_bit(self):
        expected = torch.ones(()) / 2 / 3 * VALUES
        assert torch.equal(gradient(4, torch.ones(2, 12)), expected)

    def test_per_token_loss_is_left_alone(self):
        assert torch.equal(gradient(2, UNEVEN, calculate_per_token_loss=True), VALUES * UNEVEN)
