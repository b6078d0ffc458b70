import inspect

import pytest
import torch
import torch.nn.functional as F

from megatron.core import parallel_state
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from tests.unit_tests.test_utilities import Utils


def check_against_torch(vocab, smoothing, dtype, group, **options):
    generator = torch.Generator().manual_seed(vocab)
    whole = torch.randn(5, 2, vocab, generator=generator).mul(3).to(dtype).cuda()
    target = torch.randint(vocab, (5, 2), generator=generator).cuda()
    weights = torch.rand(5, 2, generator=generator).cuda()

    # Megatron spreads the smoothing over the other words, and torch over all of them.
    reference = whole.float().clone().requires_grad_()
    spread = smoothing * vocab / (vocab - 1)
    expected = F.cross_entropy(
        reference.transpose(1, 2), target, reduction='none', label_smoothing=spread
    )
    expected.backward(weights)

    local = whole.chunk(group.size(), -1)[group.rank()].clone().requires_grad_()
    loss = vocab_parallel_cross_entropy(local.clone(), target, smoothing, **options)
    loss.backward(weights)

    torch.testing.assert_close(loss, expected)
    expected_grad = reference.grad.chunk(group.size(), -1)[group.rank()]
    torch.testing.assert_close(local.grad, expected_grad.to(dtype))
    losses = [torch.empty_like(loss) for _ in range(group.size())]
    torch.distributed.all_gather(losses, loss.detach(), group=group)
    assert all(torch.equal(other, loss) for other in losses)


class TestLabelSmoothing:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    def test_known_value(self):
        Utils.initialize_model_parallel(2, 1)
        rank = parallel_state.get_tensor_model_parallel_rank()
        logits = torch.tensor([[[0.0, 1.0]], [[2.0, 5.0]]])[rank].cuda()
        with torch.no_grad():
            loss = vocab_parallel_cross_entropy(logits, torch.tensor([3]).cuda(), 0.1)
        assert loss.item() == pytest.approx(0.472, abs=5e-4)

    @pytest.mark.parametrize('tp', [1, 2, 4])
    def test_matches_torch(self, tp):
        Utils.initialize_model_parallel(tp, 1)
        group = parallel_state.get_tensor_model_parallel_group()
        for vocab in (4, 8, 100):
            for smoothing in (0.0, 0.1, 0.5):
                for dtype in (torch.float32, torch.bfloat16):
                    check_against_torch(vocab, smoothing, dtype, group)

    @pytest.mark.skipif(
        'tp_group' not in inspect.signature(vocab_parallel_cross_entropy).parameters,
        reason='this release always uses the global group',
    )
    def test_uses_the_given_group(self):
        Utils.initialize_model_parallel(1, 1)
        group = torch.distributed.group.WORLD
        check_against_torch(16, 0.1, torch.float32, group, tp_group=group)
