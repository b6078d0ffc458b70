"""At PP=2 the interleaved schedule silently swaps activations and gradients.

With two stages the previous and the next rank are one peer, and messages match by order. Each
rank sends its gradient first but receives the activation first; so do the shapes under
`variable_seq_lengths`. We note which tensor is which as the schedule hands them over, and judge
each batch as it is finally posted: the activation leaves first, and what arrives first is the
activation. Code in between that already keeps the two apart therefore loses nothing.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ...engine.gate import acts, inspection
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._upstream import MEGATRON_LM, in_torch_distributed
from ._messages import P2P

ID = "pipeline-order"
EXCHANGE = "send_forward_backward_recv_forward_backward"  # the only call with both directions
SAID = "an activation and a gradient were out of order for one peer; put the activation first"


@dataclass
class _Exchange:
    activation: Any
    gradient: Any
    first_shape: Any = None  # the buffer for the shape that arrives first
    first_buffer: Any = None


_current: ContextVar[_Exchange | None] = ContextVar(ID, default=None)


def wrap_exchange(original: Function) -> Function:
    def exchange(*args: Any, **kwargs: Any) -> Any:
        noted = _noted(args, kwargs)
        token = _current.set(noted)
        try:
            received = original(*args, **kwargs)
        finally:
            _current.reset(token)
        if noted and _came_back_crossed(received, noted) and acts(ID, SAID):
            return received[1], received[0]
        return received

    return exchange


def wrap_batch(original: Function) -> Function:
    def batch_isend_irecv(p2p_op_list: Any, *args: Any, **kwargs: Any) -> Any:
        noted = _current.get()
        if noted is not None:
            p2p_op_list = _in_order(p2p_op_list, noted) or p2p_op_list
        return original(p2p_op_list, *args, **kwargs)

    return batch_isend_irecv


@inspection(ID)
def _noted(args: Any, kwargs: Any) -> _Exchange:
    tensors = args[1:] if args and hasattr(args[0], "pp_group") else args
    given = {**dict(zip(("output_tensor", "input_tensor_grad"), tensors)), **kwargs}
    first, second = given["output_tensor"], given["input_tensor_grad"]
    # Someone's cure above us may have exchanged the two. Only an activation needs a gradient.
    if first is not None and second is not None and second.requires_grad > first.requires_grad:
        first, second = second, first
    return _Exchange(first, second)


@inspection(ID)
def _in_order(operations: Any, noted: _Exchange) -> Any:
    operations = list(operations)
    for kind, is_crossed in ("isend", _sends_gradient_first), ("irecv", _awaits_gradient_first):
        places = [index for index, each in enumerate(operations) if each.op.__name__ == kind]
        pair = [operations[index] for index in places]
        if len(pair) == 2 and len({(each.peer, each.group, each.tag) for each in pair}) == 1:
            if is_crossed(pair[0].tensor, pair[1].tensor, noted) and acts(ID, SAID):
                operations[places[1]], operations[places[0]] = pair
            first = operations[places[0]].tensor
            if kind == "irecv":
                setattr(noted, "first_shape" if _is_a_shape(first) else "first_buffer", first)
    return operations


def _sends_gradient_first(first: Any, second: Any, noted: _Exchange) -> bool:
    if _is_a_shape(first):
        return bool(noted.activation.shape != noted.gradient.shape == tuple(first.tolist()))
    if first is noted.activation or second is noted.gradient:
        return False
    if first is noted.gradient or second is noted.activation:
        return True
    if first.requires_grad == second.requires_grad:
        raise LookupError("other code sends copies of both tensors")
    return bool(second.requires_grad)


def _awaits_gradient_first(first: Any, second: Any, noted: _Exchange) -> bool:
    """Buffers of one shape can be told apart, and exchanged, only once they are handed back."""
    return bool(first.shape != second.shape == tuple(noted.first_shape.tolist()))


def _is_a_shape(tensor: Any) -> bool:
    return tensor.dim() == 1 and not tensor.is_floating_point()


@inspection(ID)
def _came_back_crossed(received: Any, noted: _Exchange) -> bool:
    return noted.first_buffer is not None and received[1] is noted.first_buffer


FIX = Fix(
    id=ID,
    damage=Damage.WRONG_GRADIENTS,
    symptom="Wrong losses and gradients with interleaving and batched messages at PP=2",
    example="Four chunks y = w*x + 1 with w = 2, 3, 4, 5 on inputs 1, 2, 3, 4 give losses 206, "
    "326, 426, 546. They should be 206, 326, 446, 566.",
    checkpoints="Existing checkpoints still load, but hold weights that were trained with "
    "activations and gradients swapped.",
    affected={"megatron-core": Releases("0.8", fixed_in="0.20")},
    requires="pipeline_model_parallel_size == 2 and virtual_pipeline_model_parallel_size",
    triggers=[
        When("batch_p2p_comm"),
        When("variable_seq_lengths", only_if="the sequences differ in length"),
    ],
    targets=[
        Target(
            wrap_exchange,
            f"{P2P}:{EXCHANGE}(output_tensor, input_tensor_grad)",
            f"{P2P}:P2PCommunicator.{EXCHANGE}(self, output_tensor, input_tensor_grad)",
        ),
        Target(wrap_batch, *in_torch_distributed("batch_isend_irecv(p2p_op_list)")),
    ],
    report=f"{MEGATRON_LM}/issues/1450",
)
