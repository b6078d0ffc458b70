"""Finding out, without sending anything, in which order a function posts pipeline messages."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ..fix import CannotWrap, Function, NotNeeded
from ..recognise import Dummy, dry_run


def require_crossed_messages(function: Function) -> None:
    """Return only if `function` sends one batch, and in it crosses the two messages."""
    calls: list[Dummy] = []
    peer, config = Dummy("peer", calls), SimpleNamespace(use_ring_exchange_p2p=False)
    this = SimpleNamespace(config=config, prev_rank=peer, next_rank=peer, pp_group=None)
    ranks = {"prev_pipeline_rank": peer, "next_pipeline_rank": peer}
    sends = {f"tensor_send_{to}": _Message(to) for to in ("prev", "next")}
    receives = {f"tensor_recv_{source}": source for source in ("prev", "next")}
    flags = {"recv_prev": True, "recv_next": True}
    result = dry_run(
        function, calls, self=this, config=config, **ranks, **sends, **receives, **flags
    )

    def neighbour(tensor: Any) -> str:
        if isinstance(tensor, str):
            return tensor
        if tensor.dummy_name == "tensor":  # a shape to send
            return str(tensor.args[0])
        return "prev" if result[0] is tensor.tolist.returned else "next"  # a shape to receive

    batches = [call.args[0] for call in calls if call.dummy_name == "batch_isend_irecv"]
    if len(batches) != 1 or len(batches[0]) != 4:
        raise CannotWrap("it does not send one batch of four operations")
    first = {op.args[0].dummy_name: neighbour(op.args[1]) for op in reversed(batches[0])}
    if first["isend"] != first["irecv"]:
        raise NotNeeded("already keeps activations and gradients apart")


class _Message(str):
    """Stands for a tensor to send, and for its size."""

    def size(self) -> str:
        return self
