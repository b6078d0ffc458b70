import warnings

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
