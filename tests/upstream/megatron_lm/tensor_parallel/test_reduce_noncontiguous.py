import pytest
import torch

from megatron.core import parallel_state
from megatron.core.tensor_parallel.mappings import (
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from tests.unit_tests.test_utilities import Utils

LAYOUTS = {
    'contiguous': lambda t: t,
    'transposed': lambda t: t.transpose(0, 2),
    'permuted': lambda t: t.permute(1, 2, 0),
    'strided': lambda t: t[:, :, ::2],
    'narrowed': lambda t: t[:, 1:],
    'expanded': lambda t: t[:1].expand(5, -1, -1),
}


def values(scale):
    return scale * torch.arange(24.0).view(2, 3, 4).cuda()


def own_and_total_scale():
    size = parallel_state.get_tensor_model_parallel_world_size()
    return 10 ** parallel_state.get_tensor_model_parallel_rank(), int('1' * size)


class TestReduceNoncontiguous:
    def teardown_method(self):
        Utils.destroy_model_parallel()

    @pytest.mark.parametrize('tp', [2, 4])
    def test_forward_sums_any_layout(self, tp):
        Utils.initialize_model_parallel(tp, 1)
        own, total = own_and_total_scale()
        for name, layout in LAYOUTS.items():
            reduced = reduce_from_tensor_model_parallel_region(layout(values(own)))
            assert torch.equal(reduced, layout(values(total))), name

    @pytest.mark.parametrize('tp', [2, 4])
    def test_backward_sums_any_layout(self, tp):
        Utils.initialize_model_parallel(tp, 1)
        own, total = own_and_total_scale()
        for name, layout in LAYOUTS.items():
            grad = layout(values(own))
            leaf = torch.zeros(grad.shape).cuda().requires_grad_()
            copy_to_tensor_model_parallel_region(leaf).backward(grad)
            assert torch.equal(leaf.grad, layout(values(total))), name

    def test_layouts_that_autograd_makes(self):
        Utils.initialize_model_parallel(2, 1)
        own, total = own_and_total_scale()
        leaf = values(1).requires_grad_()
        (own * copy_to_tensor_model_parallel_region(leaf).sum()).backward()  # an expanded gradient
        assert torch.equal(leaf.grad, torch.full_like(leaf, total))

    @pytest.mark.parametrize('tp, layout', [(2, 'contiguous'), (1, 'transposed')])
    def test_makes_no_needless_copy(self, tp, layout):
        Utils.initialize_model_parallel(tp, 1)
        tensor = LAYOUTS[layout](values(1))
        reduced = reduce_from_tensor_model_parallel_region(tensor)
        assert reduced.data_ptr() - tensor.data_ptr() == 0
