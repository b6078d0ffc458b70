"""Under routing replay, a recomputed layer can take another microbatch's routes.

The recompute reads a queue, or the newest routes, and neither is tied to its own forward pass. We
note the routes of each checkpointed call, and give those to its recompute.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from ...engine.gate import is_watching, never_raises, should_fix
from ...fix import TRAINED_WITH_THE_BUG, Damage, Fix, Function, Releases, Target, When
from .. import _recomputing
from .._calls import during

if TYPE_CHECKING:
    from torch import Tensor

ID = "replay-recompute"
MODULE = "megatron.core.transformer.moe.router_replay"
MESSAGE = (
    "A recomputed layer would replay other routes than its forward pass did. The fix gives it the "
    "routes of that pass."
)


class Pass(NamedTuple):
    routes: dict[object, list[Tensor]]  # by the layer's RouterReplay, in the order of its calls
    is_first: bool


_pass: ContextVar[Pass | None] = ContextVar("checkpointed_pass", default=None)


def bind(function: Function) -> Function:
    replay = getattr(sys.modules.get(MODULE), "RouterReplay", None)
    if not (getattr(replay, "global_router_replay_instances", None) and is_watching(ID)):
        return function
    first: list[Pass] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        if first:
            current = Pass({key: list(each) for key, each in first[0].routes.items()}, False)
        else:
            current = Pass({}, is_first=True)
            first.append(current)
        with during(_pass, current):
            return function(*args, **kwargs)

    return run


def wrap(original: Function) -> Function:
    def get_replay_topk(self: Any, scores: Tensor, *args: Any, **kwargs: Any) -> Any:
        current = _pass.get()
        given = _find_next_routes(self) if current else None
        # It runs in any case, since the trainer counts on its taking an entry off the queue.
        result = original(self, scores, *args, **kwargs)
        if current and current.is_first and given is not None:
            current.routes.setdefault(self, []).append(given)
        elif current and not current.is_first and current.routes.get(self):
            own = current.routes[self].pop(0)
            if not _are_one_tensor(own, given) and should_fix(ID, MESSAGE):
                own = own.to(scores.device)
                return scores.gather(1, own), own
        return result

    return get_replay_topk


@never_raises(ID)
def _find_next_routes(replay: Any) -> Tensor | None:
    action = getattr(replay.router_replay_action, "name", None)
    candidates = {
        "REPLAY_FORWARD": [replay.target_topk_idx],
        "REPLAY_BACKWARD": replay.replay_backward_list[:1],
    }
    if action not in candidates:
        return None
    of_a_chunk = getattr(replay, "call_topk_idx", None)
    return next((each for each in (of_a_chunk, *candidates[action]) if each is not None), None)


def _are_one_tensor(own: Tensor, other: Tensor | None) -> bool:
    return other is not None and (own.data_ptr(), own.shape) == (other.data_ptr(), other.shape)


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Under routing replay, a recomputed layer takes the routes of another microbatch",
    example="A pass without gradients replays expert 0, and then a training pass replays expert 1. "
    "The gradient goes to expert 0. It should go to expert 1.",
    checkpoints=TRAINED_WITH_THE_BUG,
    affected={"megatron-core": Releases("0.16")},
    triggers=[
        When(
            "num_experts and recompute_granularity",
            only_if="the trainer uses Megatron's RouterReplay, and does not clear its queue or "
            "switch its action for each microbatch",
        )
    ],
    targets=[
        Target(wrap, f"{MODULE}:RouterReplay.get_replay_topk(self, scores)"),
        *_recomputing.register(ID, bind),
    ],
)
