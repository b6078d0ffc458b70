"""At PP=2 the interleaved schedule silently swaps activations and gradients.

With two stages the previous and the next rank are one peer, and messages match by order. Each
rank sends its gradient first but receives the activation first; so do the shapes under
`variable_seq_lengths`. We note which tensor is which as the schedule hands them over, and judge
each batch as it is finally posted: the activation leaves first, and what arrives first is the
activation. Code in between that already keeps the two apart therefore loses nothing.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ...engine.gate import never_raises, should_fix
from ...fix import Damage, Fix, Function, Releases, Target, When
from .._calls import Arguments
from .._upstream import MEGATRON_LM, in_torch_distributed
from ._messages import P2P

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import P2POp

ID = "pipeline-order"
MESSAGE = (
    "At PP=2 an activation and a gradient go to the same peer, in an order that would swap them. "
    "The fix puts the activation first."
)
EXCHANGE = "send_forward_backward_recv_forward_backward"  # the only call with both directions


class Exchange:
    """One call that sends in both directions. Its arguments are read only if the order matters."""

    first_shape: Tensor | None = None  # the buffer for the shape that arrives first
    first_buffer: Tensor | None = None  # the buffer for the tensor that arrives first
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def find_activation_and_gradient(self) -> tuple[Tensor, Tensor]:
        is_method = bool(self.args) and hasattr(self.args[0], "pp_group")  # from 0.14
        names = ("output_tensor", "input_tensor_grad")
        arguments = Arguments(("self", *names) if is_method else names, self.args, self.kwargs)
        first, second = map(arguments.get, names)
        # A trainer's cure above us may have exchanged the two. Only an activation needs a gradient.
        is_exchanged = second.requires_grad and not first.requires_grad
        return (second, first) if is_exchanged else (first, second)


_current: ContextVar[Exchange | None] = ContextVar(ID, default=None)


def wrap_exchange(original: Function) -> Function:
    def exchange_both_ways(*args: Any, **kwargs: Any) -> Any:
        exchange = Exchange()
        exchange.args, exchange.kwargs = args, kwargs
        token = _current.set(exchange)
        try:
            received = original(*args, **kwargs)
        finally:
            _current.reset(token)
        if exchange.first_buffer is None:
            return received
        if _came_back_swapped(received, exchange) and should_fix(ID, MESSAGE):
            gradient, activation = received
            return activation, gradient
        return received

    return exchange_both_ways


def wrap_batch(original: Function) -> Function:
    def batch_isend_irecv(p2p_op_list: list[P2POp], *args: Any, **kwargs: Any) -> Any:
        exchange = _current.get()
        if exchange is not None:
            p2p_op_list = _put_activation_first(p2p_op_list, exchange) or p2p_op_list
        return original(p2p_op_list, *args, **kwargs)

    return batch_isend_irecv


@never_raises(ID)
def _put_activation_first(operations: list[P2POp], exchange: Exchange) -> list[P2POp]:
    operations = list(operations)
    for kind, is_swapped in (("isend", _sends_gradient_first), ("irecv", _awaits_gradient_first)):
        indices = [index for index, each in enumerate(operations) if each.op.__name__ == kind]
        channels = {(operations[i].peer, operations[i].group, operations[i].tag) for i in indices}
        if len(indices) != 2 or len(channels) != 1:
            continue
        first, second = indices
        swapped = is_swapped(operations[first].tensor, operations[second].tensor, exchange)
        if swapped and should_fix(ID, MESSAGE):
            operations[first], operations[second] = operations[second], operations[first]
        if kind == "irecv" and _is_a_shape(operations[first].tensor):
            exchange.first_shape = operations[first].tensor
        elif kind == "irecv":
            exchange.first_buffer = operations[first].tensor
    return operations


def _sends_gradient_first(first: Tensor, second: Tensor, exchange: Exchange) -> bool:
    activation, gradient = exchange.find_activation_and_gradient()
    if _is_a_shape(first):
        shapes_differ = activation.shape != gradient.shape
        return shapes_differ and gradient.shape == tuple(first.tolist())
    if first is activation or second is gradient:
        return False
    if first is gradient or second is activation:
        return True
    if first.requires_grad == second.requires_grad:
        raise LookupError("other code sends copies of both tensors")
    return second.requires_grad


def _awaits_gradient_first(first: Tensor, second: Tensor, exchange: Exchange) -> bool:
    """Buffers of one shape can be told apart, and exchanged, only once they are handed back."""
    if first.shape == second.shape:
        return False
    if exchange.first_shape is None:
        raise LookupError("the buffers differ in shape, but no shapes were exchanged")
    return second.shape == tuple(exchange.first_shape.tolist())


def _is_a_shape(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and not tensor.is_floating_point()


@never_raises(ID)
def _came_back_swapped(received: tuple[Tensor, Tensor], exchange: Exchange) -> bool:
    _, gradient = received
    return gradient is exchange.first_buffer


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
    check_finds=("gradient", "layer"),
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
