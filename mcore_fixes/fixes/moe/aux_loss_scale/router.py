"""Under per-token loss, the router has to multiply each loss by the tokens of all TP and CP ranks.

While one of the router's loss methods runs, we hold the factor that it lacks. The scaler takes it
up as the loss is attached, and multiplies the loss's gradient by it.
"""

from __future__ import annotations

import math
import operator
import sys
import weakref
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

from ....engine.gate import is_watching, never_raises, run_while_tracing, should_fix
from ....fix import Function
from ..._calls import Arguments, parameter_names, replacing_attribute
from ..._probing import probe
from .._router import (
    IS_COPY,
    ROUTER_MODULE,
    copy_for_probe,
    make_even_inputs,
    may_use,
    measure_missing_factor,
)
from . import token_count
from .causes import (
    CORE,
    COUNTS_TP_CP_TWICE,
    ID,
    MISSES_BATCH,
    MISSES_TOKENS,
    MISSES_TP_CP,
    describe_cure,
    explain,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

    from megatron.core.transformer.moe.router import TopKRouter

LOSS_NAMES = {
    "apply_z_loss": "z loss",
    "apply_load_balancing_loss": "auxiliary loss",
    "_apply_aux_loss": "aux_loss",
    "_apply_seq_aux_loss": "seq_aux_loss",
    "_apply_global_aux_loss": "global_aux_loss",
}
# Primes, so that the factor that a probe measures tells which of the two is missing.
PROBE_TOKENS, PROBE_BATCH = 11, 7
PROBER = "_mcore_fixes_aux_loss_prober"  # the router's attribute


@dataclass
class _Pending:
    """The correction of the loss that is about to be attached.

    It is not a `threading.local`, because torch.compile loses what is written to one.
    """

    loss_name: str = ""
    numerator: int = 1
    denominator: int = 1
    lacks_tokens: bool = False


_pending = _Pending()


class Prober:
    """One for each router. torch.compile can call its method outside the graph, as it traces."""

    def __init__(self, router: TopKRouter) -> None:
        self.router = weakref.ref(router)  # which holds us

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the router gets None, and makes a prober of its own."""
        return type(None), ()

    @probe(ID)
    def find_factor(self, method: str, is_batched: bool, is_padded: bool) -> tuple[Any, ...]:
        """The size of TP x CP, followed by the names of the factors that the method gets wrong."""
        from megatron.core import parallel_state

        router: Any = self.router()
        group = getattr(router, "tp_cp_group", None)
        tp_cp_size = (group or parallel_state.get_tensor_and_context_parallel_group()).size()
        possible = _list_possible_causes(tp_cp_size, is_batched, is_padded)
        if not possible:  # then the trainer's code is not run at all
            return (tp_cp_size,)
        measured = _measure(copy_for_probe(router, tp_cp_size), method, is_batched, is_padded)
        return (tp_cp_size, *explain(measured, possible, LOSS_NAMES[method]))


def wrap_init(original: Function) -> Function:
    def __init__(self: TopKRouter, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if hasattr(type(self), "forward"):
            setattr(self, PROBER, Prober(self))

    return __init__


def wrap_loss(original: Function) -> Function:
    method = original.__name__
    names = parameter_names(original)[1:]

    def apply_loss(self: TopKRouter, *args: Any, **kwargs: Any) -> Any:
        if not (_is_training(self) and _is_in_use(self, method) and is_watching(ID)):
            return original(self, *args, **kwargs)
        arguments = Arguments(names, args, kwargs)
        bsz = operator.index(arguments.get("bsz") or 1)  # which makes it a constant in a graph
        is_padded = bool(arguments.get("with_padding_mask"))
        if getattr(self, PROBER, None) is None:  # it is a copy, or older than the plugin's import
            setattr(self, PROBER, Prober(self))
        tp_cp_size, *causes = getattr(self, PROBER).find_factor(method, bsz > 1, is_padded) or (1,)
        if not causes:
            return original(self, *args, **kwargs)

        _pending.loss_name = LOSS_NAMES[method]
        _pending.lacks_tokens = "tokens" in causes
        _pending.numerator = (tp_cp_size if "tp_cp" in causes else 1) * (
            bsz if "bsz" in causes else 1
        )
        _pending.denominator = tp_cp_size if "tp_cp_twice" in causes else 1
        try:
            return original(self, *args, **kwargs)
        finally:
            _pending.loss_name = ""

    return apply_loss


def wrap_scaler_forward(original: Function) -> Function:
    def forward(ctx: Any, output: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _pending.loss_name and _pending.lacks_tokens:
            # Whether that is wrong, we know only once the loss function has run.
            ctx.mcore_fixes_tokens = len(output) * _pending.numerator
        elif _pending.loss_name:
            numerator, denominator = operator.index(_pending.numerator), _pending.denominator
            if _should_scale(_pending.loss_name, numerator, denominator):
                ctx.mcore_fixes_factor = numerator / denominator
        return original(ctx, output, *args, **kwargs)

    return forward


@run_while_tracing
def _should_scale(loss_name: str, numerator: int, denominator: int) -> bool:
    return should_fix(ID, describe_cure(loss_name, Fraction(numerator, denominator)))


def wrap_scaler_backward(original: Function) -> Function:
    def backward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        grads = original(ctx, *args, **kwargs)
        factor = _read_factor(ctx)
        if factor is None:
            return grads
        grad_output, grad_loss, *others = grads
        return (grad_output, grad_loss * factor, *others)

    return backward


@never_raises(ID)
def _read_factor(ctx: Any) -> float | None:
    if not hasattr(ctx, "mcore_fixes_tokens"):
        return getattr(ctx, "mcore_fixes_factor", None)
    microbatches = token_count.find_missing_microbatches()
    message = describe_cure("auxiliary and z loss", "the tokens of one DP replica's microbatches")
    if microbatches and should_fix(ID, message):
        return float(ctx.mcore_fixes_tokens * microbatches)
    return None


@never_raises(ID)
def _is_training(router: TopKRouter) -> bool:
    import torch

    return router.training and torch.is_grad_enabled() and not hasattr(router, IS_COPY)


@never_raises(ID)
def _is_in_use(router: TopKRouter, method: str) -> bool:
    if method == "apply_z_loss":
        return bool(router.config.moe_z_loss_coeff)
    if method == "apply_load_balancing_loss":
        return bool(router.config.moe_aux_loss_coeff)
    return may_use(router, LOSS_NAMES[method])


def _list_possible_causes(
    tp_cp_size: int, is_batched: bool, is_padded: bool
) -> dict[str, Fraction]:
    """What the installed release can get wrong in this layout, and by which factor in a probe."""
    possible = {}
    if MISSES_TOKENS.include_installed(CORE):
        possible["tokens"] = Fraction(PROBE_TOKENS)
    if tp_cp_size > 1 and not is_padded and MISSES_TP_CP.include_installed(CORE):
        possible["tp_cp"] = Fraction(tp_cp_size)
    if tp_cp_size > 1 and is_padded and COUNTS_TP_CP_TWICE.include_installed(CORE):
        possible["tp_cp_twice"] = Fraction(1, tp_cp_size)
    if is_batched and MISSES_BATCH.include_installed(CORE):
        possible["bsz"] = Fraction(PROBE_BATCH)
    return possible


def _measure(twin: Any, method: str, is_batched: bool, is_padded: bool) -> Fraction:
    """Each rank has 1 / (TP x CP) of the loss, so the right value is the loss times its tokens."""
    import torch

    if method == "apply_z_loss":
        logits = torch.ones(PROBE_TOKENS, 2, device="cpu", requires_grad=True)
        z_loss = (1 + math.log(2)) ** 2
        return measure_missing_factor(PROBE_TOKENS * z_loss, partial(twin.apply_z_loss, logits))
    if method == "apply_load_balancing_loss":
        return measure_missing_factor(PROBE_TOKENS, partial(_apply_old_balancing_loss, twin))

    bsz = PROBE_BATCH if is_batched else 1
    inputs = make_even_inputs(twin, PROBE_TOKENS * bsz)
    shape = (PROBE_TOKENS, bsz) if method == "_apply_seq_aux_loss" else ()
    options = {"with_padding_mask": True} if is_padded else {}
    run = partial(getattr(twin, method), *inputs, *shape, **options)
    return measure_missing_factor(PROBE_TOKENS * bsz, run)


def _apply_old_balancing_loss(twin: Any) -> Any:
    """Up to 0.13 the loss itself is computed with a real group, so we give its value instead."""
    import torch

    def rank_share(
        *args: Any, sequence_partition_group: ProcessGroup | None, moe_aux_loss_coeff: float = 0
    ) -> Tensor:
        ranks = sequence_partition_group.size() if sequence_partition_group else 1
        return torch.full((), (moe_aux_loss_coeff or args[-1]) / ranks, device="cpu")

    probs = make_even_inputs(twin, PROBE_TOKENS).probs
    if "load_balancing_loss_func" in parameter_names(twin.apply_load_balancing_loss.__func__):
        return twin.apply_load_balancing_loss(activation=probs, load_balancing_loss_func=rank_share)
    with replacing_attribute(
        sys.modules[ROUTER_MODULE], "switch_load_balancing_loss_func", rank_share
    ):
        return twin.apply_load_balancing_loss(probs, probs.sum(0), activation=probs)  # up to 0.10
