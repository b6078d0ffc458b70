import pytest
import torch
import torch.distributed as dist

from tests.unit_tests.test_utilities import Utils
from tests.upstream.pytorch import views


def setup_function():
    Utils.initialize_distributed()


def test_any_layout_on_either_side():
    for ranks, group, root, shape, dtype, chance in views.random_cases():
        tensor = views.holding(chance, views.values_of(Utils.rank, shape, dtype))
        slots = [views.random_view(chance, shape, dtype) for _ in ranks if Utils.rank == root]
        listed = [view for view, _ in slots] or None
        views.call_somehow(
            chance, dist.gather, tensor=tensor, gather_list=listed, dst=root, group=group
        )
        for rank, (view, whole) in zip(ranks, slots):
            views.assert_holds_only(view, whole, views.values_of(rank, shape, dtype))


@pytest.mark.parametrize('finish', views.WAYS_TO_FINISH)
def test_channels_last_is_in_place_however_one_waits(finish):
    ranks = range(Utils.world_size)
    listed = [views.channels_last(0).zero_() for _ in ranks] if Utils.rank == 0 else None
    work = dist.gather(views.channels_last(Utils.rank), listed, async_op=True)
    views.WAYS_TO_FINISH[finish](work)
    seen = [slot.clone() for slot in listed or []]
    views.assert_is_the_backends_own(work)
    assert all(torch.equal(slot, views.channels_last(rank)) for rank, slot in enumerate(seen))


@pytest.mark.parametrize('finish', ['future', 'poll'])
def test_expanded_input_and_strided_slots(finish):
    expanded = views.values_of(Utils.rank, (3, 1), torch.float32).expand(3, 2)
    slots = torch.zeros(3, 2, Utils.world_size, device=views.device())
    listed = list(slots.unbind(2)) if Utils.rank == 0 else None
    views.WAYS_TO_FINISH[finish](dist.gather(expanded, listed, async_op=True))
    for rank, slot in enumerate(listed or []):
        assert torch.equal(slot, views.values_of(rank, (3, 1), torch.float32).expand(3, 2))


def test_contiguous_call_returns_the_backends_own_handle():
    tensor = torch.ones(2, device=views.device())
    listed = [tensor * 0 for _ in range(Utils.world_size)] if Utils.rank == 0 else None
    work = dist.gather(tensor, listed, async_op=True)
    work.wait()
    views.assert_is_the_backends_own(work)
    assert all(torch.equal(slot, tensor) for slot in listed or [])


def test_bad_arguments_get_torchs_own_error():
    with pytest.raises((TypeError, RuntimeError), match='tensor'):
        dist.gather('no tensor')
