import pytest
import torch
import torch.nn.functional as F
from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

from tests.unit_tests.test_utilities import Utils

LAYOUTS = {
    'transposed': lambda weights: weights.t().contiguous().t(),
    'contiguous': lambda weights: weights,
    'expanded': lambda weights: weights[:1].expand_as(weights),
    'masked': lambda weights: (weights > weights.median()).float().t().contiguous().t(),
}


def check_against_torch(shape, layout, group=None, reduce=False):
    generator = torch.Generator().manual_seed(1)
    whole = torch.randn(*shape, 16, generator=generator).cuda().requires_grad_()
    labels = torch.randint(16, shape, generator=generator).cuda()
    weights = LAYOUTS[layout](torch.rand(shape, generator=generator).cuda())
    weights = weights.sum() if reduce else weights
    expected = F.cross_entropy(
        whole.transpose(1, 2), labels, reduction='mean' if reduce else 'none'
    )
    expected.backward(weights)

    size, rank = (group.size(), group.rank()) if group else (1, 0)
    local = whole.detach().chunk(size, -1)[rank].contiguous().requires_grad_()
    loss = parallel_cross_entropy(local.clone(), labels, 0.0, reduce, group).view(expected.shape)
    loss.backward(weights)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(local.grad, whole.grad.chunk(size, -1)[rank])


def setup_function():
    Utils.initialize_distributed()


@pytest.mark.parametrize('layout', LAYOUTS)
@pytest.mark.parametrize('shape', [(3, 2), (3, 1), (1, 1)])
def test_each_token_gets_its_own_weight(shape, layout):
    check_against_torch(shape, layout)


def test_with_tensor_parallelism():
    check_against_torch((3, 2), 'transposed', torch.distributed.group.WORLD)


def test_reduced_loss():
    check_against_torch((3, 2), 'contiguous', reduce=True)
