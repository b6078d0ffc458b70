"""Knowing which model chunks one of Megatron's optimizers steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..fix import Function, Target
from ._calls import Arguments

if TYPE_CHECKING:
    from torch.nn import Module

GET_PARAM_GROUPS = "megatron.core.optimizer:_get_param_groups(model_chunks)"
HAS_OPTIMIZER = "_mcore_fixes_has_optimizer"  # the chunk's attribute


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


TARGET = Target(wrap, GET_PARAM_GROUPS)
