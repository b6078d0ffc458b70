"""Noticing that a trainer runs its own copy of a function that a fix wraps.

A subclass, a method set on one object or a private schedule leaves our wrapper in its place, so the
fix looks applied. But some wrappers have to run in every training step. When a model finishes its
first step, we name each fix whose trigger its config meets, and whose wrapper has not run,
though the module that should call it has.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Iterator, Sequence

from .. import projects, triggers
from ..fix import Fix, Function, Location, Target
from . import failures, gate, registry
from .log import describe, warn_once

if TYPE_CHECKING:
    from torch.nn import Module, Parameter
    from torch.utils.hooks import RemovableHandle

    from megatron.core.transformer import TransformerConfig

# By chunk: the hooks that watch its second step.
_checked_chunks: weakref.WeakKeyDictionary[Module, list[RemovableHandle]]
_checked_chunks = weakref.WeakKeyDictionary()


def wrap(original: Function) -> Function:
    def finalize_model_grads(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        try:
            _check_new_chunks(args[0] if args else kwargs["model"])
        except Exception as error:
            message = f"The plugin could not check that its fixes ran: {describe(error)}."
            warn_once(message, key=wrap)
        return result

    return finalize_model_grads


def _check_new_chunks(model: Sequence[Module]) -> None:
    for chunk in model:
        if chunk in _checked_chunks:
            for hook in _checked_chunks[chunk]:
                hook.remove()
            _checked_chunks[chunk].clear()
            continue
        _checked_chunks[chunk] = []
        # A trainer may have replaced a function since the process groups were set up.
        failures.announce(failures.find_failures(registry.records), is_strict=False)
        for module in _one_training_module_of_each_class(chunk):
            if not _list_bypasses(module):
                continue
            if not _is_capturing() and any(map(_has_gradient, module.parameters())):
                _warn_of_bypasses(module)
            else:  # the next step shows whether it trains
                _checked_chunks[chunk].append(module.register_forward_hook(_warn_if_it_trains))


def _one_training_module_of_each_class(chunk: Module) -> list[Module]:
    configured = [m for m in chunk.modules() if "config" in vars(m) and m.training]
    return list({type(module): module for module in configured}.values())


def _is_capturing() -> bool:
    import torch

    return bool(torch.cuda.is_current_stream_capturing())


def _has_gradient(parameter: Parameter) -> bool:
    """This waits for the GPU."""
    gradient = getattr(parameter, "main_grad", parameter.grad)
    return gradient is not None and bool(getattr(gradient, "_local_tensor", gradient).any())


def _warn_if_it_trains(module: Module, inputs: object, output: object) -> None:
    import torch

    if module.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        _warn_of_bypasses(module)


def _warn_of_bypasses(module: Module) -> None:
    for fix, location in _list_bypasses(module):
        gate.warn_skipped(fix.id, _describe_bypass(location))


def _list_bypasses(module: Module) -> list[tuple[Fix, Location]]:
    fixes = registry.fixes().values()
    return [(fix, location) for fix in fixes for location in _find_bypassed_locations(fix, module)]


def _find_bypassed_locations(fix: Fix, module: Module) -> Iterator[Location]:
    class_names = [each.__name__ for each in type(module).__mro__]
    for target in fix.targets:
        if target.runs_in not in class_names or target.wrap.__module__ in registry.entered:
            continue
        wrapped = [location for location in target.locations if _is_wrapped(location)]
        if wrapped and _may_be_triggered(fix, vars(module)["config"]):
            yield wrapped[0]


def _is_wrapped(location: Location) -> bool:
    attempt = registry.attempts.get(location)
    return attempt is not None and attempt.state.name == registry.APPLIED


def _may_be_triggered(fix: Fix, config: TransformerConfig) -> bool:
    settings = dict(vars(config))
    settings["num_experts"] = settings.get("num_moe_experts")
    versions = {name: projects.version(name) for name in (triggers.CORE, triggers.TE)}
    found = triggers.is_triggered(fix, settings, versions)
    return bool(found.value or found.unknowns)


def _describe_bypass(location: Location) -> str:
    return (
        f"This run's settings can meet the bug, but its training step did not call "
        f"{location}, where the fix acts. The trainer runs its own code there, which the fix "
        "does not reach. Check that code for the bug."
    )


TARGET = Target(wrap, "megatron.core.distributed.finalize_model_grads:finalize_model_grads()")
