"""Seeded random views, shared by the tests of gather and scatter."""

import random
import time

import torch
import torch.distributed as dist

DTYPES = [torch.float32, torch.float64, torch.float16, torch.int64, torch.uint8]
CASES = 150
FILLER = 99


def device():
    return torch.cuda.current_device() if torch.cuda.is_available() else 'cpu'


def values_of(rank, shape, dtype):
    flat = (torch.arange(torch.Size(shape).numel()) + 7 * rank) % FILLER
    return flat.view(shape).to(device=device(), dtype=dtype)


def random_view(chance, shape, dtype):
    """A view of `shape` into a larger tensor of FILLER, and that tensor."""
    if chance.random() < 0.25:
        whole = torch.full(shape, FILLER, dtype=dtype, device=device())
        return whole, whole
    order = chance.sample(range(len(shape)), len(shape))
    cuts = [slice(chance.randint(0, 2), None, chance.randint(1, 3)) for _ in shape]
    sizes = [cut.start + shape[axis] * cut.step for cut, axis in zip(cuts, order)]
    whole = torch.full(sizes, FILLER, dtype=dtype, device=device())
    return whole[tuple(cuts)].permute([order.index(axis) for axis in range(len(shape))]), whole


def holding(chance, values):
    return random_view(chance, values.shape, values.dtype)[0].copy_(values)


def assert_holds_only(view, whole, values):
    assert torch.equal(view, values)
    view.fill_(FILLER)
    assert (whole == FILLER).all(), 'memory outside the view was written'


def random_cases():
    """Yields what all ranks agree on, and a source of layouts that is this rank's own."""
    size, rank = dist.get_world_size(), dist.get_rank()
    halves = [list(range(first, size, 2)) for first in (0, 1)]
    groups = [(list(range(size)), None), *((ranks, dist.new_group(ranks)) for ranks in halves)]
    for seed in range(CASES):
        shared = random.Random(seed)
        ranks, group = shared.choice(groups)
        shape = [shared.randint(1, 4) for _ in range(shared.randint(1, 4))]
        if rank in ranks:
            layouts = random.Random(seed * size + rank)
            yield ranks, group, shared.choice(ranks), shape, shared.choice(DTYPES), layouts


def call_somehow(chance, collective, **arguments):
    """Call with some of the arguments by position, and asynchronously half of the time."""
    arguments['async_op'] = chance.random() < 0.5
    is_async, leading = arguments['async_op'], list(arguments)[: chance.randint(0, 5)]
    work = collective(*[arguments.pop(name) for name in leading], **arguments)
    assert (work is not None) == is_async
    if is_async:
        work.wait()


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def poll_future(work):
    future = work.get_future()
    while not future.done():
        pass
    future.wait()


def barrier_and_synchronize(work):
    dist.barrier()
    work.synchronize()


WAYS_TO_FINISH = {
    'wait': lambda work: work.wait(),
    'unbound wait': torch._C._distributed_c10d.Work.wait,
    'barrier': lambda work: dist.barrier(),
    'synchronize': barrier_and_synchronize,
    'poll': poll,
    'future': lambda work: work.get_future().wait(),
    'polled future': poll_future,
    'chained future': lambda work: work.get_future().then(lambda future: None).wait(),
}


def channels_last(rank):
    """Large enough for a late copy to show."""
    values = values_of(rank, (8, 16, 32, 32), torch.float32)
    return values.contiguous(memory_format=torch.channels_last)


def assert_is_the_backends_own(work):
    assert type(work).__module__.startswith('torch.')
    assert issubclass(type(work), torch._C._distributed_c10d.Work)
