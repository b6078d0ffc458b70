import inspect
from unittest import mock

import pytest
import torch

from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction

TAKES_INDICES = (
    'topk_indices' in inspect.signature(moe_utils.topk_routing_with_score_function).parameters
)
ROUTES = [[2, 3], [0, 3], [1, 0]]


@pytest.fixture
def replay():
    """With a kernel that only says that it was called."""
    kernel = mock.Mock(return_value=('fused', 'fused'))
    with mock.patch.dict(vars(moe_utils), HAVE_TE=True, fused_topk_with_score_function=kernel):
        yield RouterReplay()
    RouterReplay.clear_global_router_replay_instances()


def route(replay, **options):
    logits = torch.randn(3, 4, generator=torch.Generator().manual_seed(1)).cuda()
    return logits, *moe_utils.topk_routing_with_score_function(
        logits, 2, fused=True, router_replay=replay, **options
    )


@pytest.mark.parametrize('action', ['replay_forward', 'replay_backward'])
@pytest.mark.parametrize('as_indices', [False, True][: 1 + TAKES_INDICES])
def test_routes_are_replayed(replay, action, as_indices):
    routes = torch.tensor(ROUTES).cuda()
    replay.set_target_indices(routes)
    replay.set_router_replay_action(RouterReplayAction(action))
    options = {'topk_indices': torch.empty_like(routes, dtype=torch.int16)} if as_indices else {}
    logits, probs, chosen = route(replay, **options)
    right = torch.zeros_like(logits).scatter(1, routes, logits.gather(1, routes).softmax(1))
    assert not isinstance(probs, str)
    torch.testing.assert_close(probs, right)
    torch.testing.assert_close(chosen, routes.short() if as_indices else right > 0)


def test_routes_are_recorded(replay):
    replay.set_router_replay_action(RouterReplayAction.RECORD)
    logits, _, _ = route(replay)
    recorded = replay.get_recorded_indices()
    assert recorded.sort().values.tolist() == logits.topk(2).indices.sort().values.tolist()


def test_without_an_action_the_fusion_stays(replay):
    assert route(replay)[1] == 'fused'
