"""pipeline-order must recognise the fault, since it would cause it in any other code."""

import itertools

import pytest

from mcore_fixes.fix import CannotWrap, NotNeeded
from mcore_fixes.fixes import pipeline_order

OPERATIONS = ["send_prev", "recv_prev", "send_next", "recv_next"]


class Wire:
    """Takes torch's place for the toy function, and returns the batch instead of sending it."""

    isend, irecv = "send", "receive"

    def __init__(self):
        self.distributed = self

    def P2POp(self, operation, tensor):
        return tensor

    def batch_isend_irecv(self, batch):
        return batch


def toy_function(order, before="pass"):
    operations = (f"torch.distributed.P2POp(torch.distributed.i{o[:4]}, tensor_{o})" for o in order)
    source = (
        f"def batched(*, {', '.join(f'tensor_{o}' for o in OPERATIONS)}, group,"
        " prev_pipeline_rank, next_pipeline_rank):\n"
        f"    ops = [{', '.join(operations)}]\n"
        f"    {before}\n"
        "    return torch.distributed.batch_isend_irecv(ops)\n"
    )
    namespace = {"torch": Wire()}
    exec(source, namespace)
    return namespace["batched"]


def posted(function, previous=1, following=1):
    tensors = {f"tensor_{o}": o for o in OPERATIONS}
    return function(
        **tensors, group=None, prev_pipeline_rank=previous, next_pipeline_rank=following
    )


def is_crossed(order):
    first_sent = next(o for o in order if o.startswith("send"))
    first_received = next(o for o in order if o.startswith("recv"))
    return (first_sent == "send_next") != (first_received == "recv_prev")


def test_gives_upstreams_newer_order():
    wrapper = pipeline_order.wrap_data(toy_function(OPERATIONS))
    assert posted(wrapper) == ["send_next", "recv_prev", "send_prev", "recv_next"]
    assert posted(wrapper, previous=0, following=2) == OPERATIONS


@pytest.mark.parametrize("order", list(itertools.permutations(OPERATIONS)))
def test_any_order_ends_up_right(order):
    if is_crossed(order):
        assert not is_crossed(posted(pipeline_order.wrap_data(toy_function(order))))
    else:
        with pytest.raises(NotNeeded):
            pipeline_order.wrap_data(toy_function(order))


def test_fork_that_reorders_for_one_peer():
    fix = "if prev_pipeline_rank == next_pipeline_rank: ops[0], ops[2] = ops[2], ops[0]"
    with pytest.raises(NotNeeded):
        pipeline_order.wrap_data(toy_function(OPERATIONS, fix))


@pytest.mark.parametrize(
    "unknown",
    [
        "if group.rank() % 2: ops.reverse()",
        "if group.rank() == 1: ops.reverse()",
        "if prev_pipeline_rank > 0: ops.reverse()",
        "import os",
        "torch.distributed.batch_isend_irecv([ops.pop(), ops.pop()])",
        "return somebody_elses(ops)",
    ],
)
def test_stands_back_from_unknown_code(unknown):
    with pytest.raises(CannotWrap):
        pipeline_order.wrap_data(toy_function(OPERATIONS, unknown))


def test_stands_back_from_another_wrapper():
    inner = toy_function(OPERATIONS)
    with pytest.raises(CannotWrap):
        pipeline_order.wrap_data(lambda **kwargs: inner(**kwargs))
