"""At PP=2 the interleaved schedule silently swaps activations and gradients.

With two stages the previous and the next rank are one peer, and messages match by order. Each
rank sends its gradient first but receives the activation first; so do the shapes under
`variable_seq_lengths`. We exchange the two tensors to send, which gives upstream's newer order
in the same single batch. On fixed code that would cause the fault, so a dry run must first show
the faulty order.
"""

from __future__ import annotations

import sys
from typing import Any

from ..fix import Fix, Function, NotNeeded, Releases, Target
from ..log import announce
from ..recognise import mentions
from ._message_order import require_crossed_messages
from ._shared import MEGATRON_LM, P2P

ID = "pipeline-order"
SAID = "an activation and a gradient go to the same peer; sent the activation first"


def wrap_data(original: Function) -> Function:
    require_crossed_messages(original)

    def _batched_p2p_ops(*args: Any, **kwargs: Any) -> Any:
        forward, backward = kwargs.get("tensor_send_next"), kwargs.get("tensor_send_prev")
        if forward is not None and backward is not None:
            previous, following = _neighbours(**kwargs)
            if previous == following:
                announce(ID, SAID)
                kwargs.update(tensor_send_next=backward, tensor_send_prev=forward)
        return original(*args, **kwargs)

    return _batched_p2p_ops


def wrap_shapes(original: Function) -> Function:
    if mentions(original, "_batched_p2p_ops"):
        raise NotNeeded("leaves the order to _batched_p2p_ops")
    require_crossed_messages(original)
    names = original.__code__.co_varnames[: original.__code__.co_argcount]

    def _communicate_shapes(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args)), **kwargs}
        forward, backward = given["tensor_send_next"], given["tensor_send_prev"]
        if forward is not None and backward is not None:
            this = given.get("self")
            config = given["config"] if this is None else this.config
            previous, following = (
                _neighbours() if this is None else (this.prev_rank, this.next_rank)
            )
            if previous == following and not config.use_ring_exchange_p2p:
                announce(ID, SAID)
                given.update(tensor_send_next=backward, tensor_send_prev=forward)
                return original(**given)
        return original(*args, **kwargs)

    return _communicate_shapes


def _neighbours(prev_pipeline_rank: Any = None, next_pipeline_rank: Any = None, **_: Any) -> Any:
    if prev_pipeline_rank is not None:
        return prev_pipeline_rank, next_pipeline_rank
    p2p = sys.modules[P2P]  # older releases ask the global state
    return p2p.get_pipeline_model_parallel_prev_rank(), p2p.get_pipeline_model_parallel_next_rank()


FIX = Fix(
    id=ID,
    symptom="Wrong losses and gradients with the interleaved schedule at PP=2",
    example="Four chunks y = w*x + 1 with w = 2, 3, 4, 5 on inputs 1, 2, 3, 4 give losses 206, "
    "326, 426, 546. They should be 206, 326, 446, 566.",
    targets=[
        Target(wrap_data, f"{P2P}:_batched_p2p_ops(*, tensor_send_prev, tensor_send_next)"),
        Target(
            wrap_shapes,
            f"{P2P}:_communicate_shapes(tensor_send_next, tensor_send_prev)",
            f"{P2P}:P2PCommunicator._communicate_shapes(self, tensor_send_next, tensor_send_prev)",
        ),
    ],
    affected={"megatron-core": Releases("0.8", "0.19")},
    bug=f"{MEGATRON_LM}/issues/1450",
    upstream="fixed in megatron-core 0.20",
)
