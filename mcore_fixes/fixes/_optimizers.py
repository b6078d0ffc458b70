"""Megatron's optimizers: their groups, the chunks that they step, and work that waits for them."""

from __future__ import annotations

from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, Hashable, Iterator

from ..fix import Function, Target
from ._calls import Arguments
from ._upstream import OPTIMIZER

if TYPE_CHECKING:
    from torch.nn import Module

GET_PARAM_GROUPS = "megatron.core.optimizer:_get_param_groups(model_chunks)"
HAS_OPTIMIZER = "_mcore_fixes_has_optimizer"  # the chunk's attribute


_due: dict[Hashable, Callable[[], None]] = {}


def before_the_next_step(key: Hashable, action: Callable[[], None]) -> None:
    """The action takes the place of one with the same key that is still waiting."""
    _due[key] = action


def do_what_is_due() -> None:
    for key in list(_due):
        _due.pop(key)()


def get_inner(state_dict: dict[Any, Any]) -> dict[Any, Any]:
    """The state of the torch optimizer, which all but FP32Optimizer keep one level down."""
    inner: dict[Any, Any] = state_dict.get("optimizer", state_dict)
    return inner


@contextmanager
def at_zero(groups: list[dict[str, Any]], *names: str) -> Iterator[None]:
    """Those settings of the parameter groups, such as lr, for the length of the block."""
    saved = [{name: group[name] for name in names if name in group} for group in groups]
    for group, settings in zip(groups, saved):
        group.update({name: 0 * value for name, value in settings.items()})
    try:
        yield
    finally:
        for group, settings in zip(groups, saved):
            group.update(settings)


def steps(chunk: Module) -> bool:
    return HAS_OPTIMIZER in vars(chunk)


def find_chunks(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Module]:
    """Those that a call of `_get_param_groups` is about."""
    import torch

    chunks = Arguments(["model_chunks"], args, kwargs).get("model_chunks")
    if not isinstance(chunks, (list, tuple)):
        return []
    return [chunk for chunk in chunks if isinstance(chunk, torch.nn.Module)]


def wrap(original: Function) -> Function:
    def _get_param_groups(*args: Any, **kwargs: Any) -> Any:
        for chunk in find_chunks(args, kwargs):
            vars(chunk)[HAS_OPTIMIZER] = True
        return original(*args, **kwargs)

    return _get_param_groups


def wrap_prepare_grads(original: Function) -> Function:
    def prepare_grads(*args: Any, **kwargs: Any) -> Any:
        do_what_is_due()
        return original(*args, **kwargs)

    return prepare_grads


TARGETS = [
    Target(wrap, GET_PARAM_GROUPS),
    Target(wrap_prepare_grads, f"{OPTIMIZER}:FP32Optimizer.prepare_grads(self)"),
    Target(wrap_prepare_grads, f"{OPTIMIZER}:MixedPrecisionOptimizer.prepare_grads(self)"),
]
