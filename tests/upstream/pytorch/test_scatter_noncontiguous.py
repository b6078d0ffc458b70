import warnings

import pytest
import torch
import torch.distributed as dist

from tests.unit_tests.test_utilities import Utils
from tests.upstream.pytorch import views


def setup_function():
    Utils.initialize_distributed()


def test_any_layout_on_either_side():
    for ranks, group, root, shape, dtype, chance in views.random_cases():
        parts = [views.values_of(rank, shape, dtype) for rank in ranks if Utils.rank == root]
        listed = [views.holding(chance, part) for part in parts] or None
        view, whole = views.random_view(chance, shape, dtype)
        views.call_somehow(
            chance, dist.scatter, tensor=view, scatter_list=listed, src=root, group=group
        )
        views.assert_holds_only(view, whole, views.values_of(Utils.rank, shape, dtype))


@pytest.mark.parametrize('finish', views.WAYS_TO_FINISH)
def test_channels_last_is_in_place_however_one_waits(finish):
    parts = [views.channels_last(rank) for rank in range(Utils.world_size)]
    for _ in range(5):
        output = torch.zeros_like(parts[0])
        work = dist.scatter(output, parts if Utils.rank == 0 else None, async_op=True)
        views.WAYS_TO_FINISH[finish](work)
        last = output[-1, -1, -1].clone()
        assert torch.equal(last, parts[Utils.rank][-1, -1, -1])
        assert torch.equal(output, parts[Utils.rank])
        views.assert_is_the_backends_own(work)


def test_asynchronous_call_does_not_wait_for_the_root():
    side = dist.new_group(backend='gloo')
    parts = [views.channels_last(rank) for rank in range(Utils.world_size)]
    output = torch.zeros_like(parts[0])
    dist.scatter(output, parts if Utils.rank == 0 else None)  # NCCL connects, and that does wait
    if Utils.rank == 0:
        dist.barrier(side)
    work = dist.scatter(output.zero_(), parts if Utils.rank == 0 else None, async_op=True)
    if Utils.rank > 0:
        dist.barrier(side)
    work.wait()
    assert torch.equal(output, parts[Utils.rank])


@pytest.mark.parametrize('async_op', [False, True])
def test_into_a_weight_between_forward_and_backward(async_op):
    weight = views.channels_last(0).zero_().requires_grad_()
    inputs = torch.ones_like(weight, requires_grad=True)
    loss = (weight * inputs).sum()
    parts = [views.channels_last(rank) for rank in range(Utils.world_size)]
    dist.scatter(weight, parts if Utils.rank == 0 else None, async_op=async_op)
    dist.barrier()
    loss.backward()
    assert torch.equal(inputs.grad, parts[Utils.rank])


def test_into_a_parameter_and_an_inference_tensor():
    with torch.inference_mode():
        for_inference = torch.zeros(3, 2, device=views.device())
    parameter = torch.zeros(3, 2, device=views.device(), requires_grad=True)
    parts = [views.values_of(rank, (2, 3), torch.float32) for rank in range(Utils.world_size)]
    for whole in (parameter, for_inference):
        dist.scatter(whole.t(), parts if Utils.rank == 0 else None)
        assert torch.equal(whole.t(), parts[Utils.rank])


def test_rank_outside_the_group_keeps_its_values():
    group = dist.new_group([0])
    whole = views.values_of(1, (3, 2), torch.float32)
    if Utils.rank > 0:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            dist.scatter(whole.t(), group=group, **first_rank_of_the_group())
    assert torch.equal(whole, views.values_of(1, (3, 2), torch.float32))


def first_rank_of_the_group():
    return {'group_src': 0} if torch.__version__ >= '2.6' else {'src': 0}
