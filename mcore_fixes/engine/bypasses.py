"""Noticing that a trainer runs its own copy of a function that a fix wraps.

A subclass, a method set on one object or a private schedule leaves our wrapper in its place, so the
fix looks applied. But some wrappers have to run in every training step. When a model finishes its
first step, we name each fix whose trigger its config meets, and whose wrapper has not run.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Iterator, Sequence

from .. import projects, triggers
from ..fix import Fix, Function, Place, Target
from . import failures, gate, registry
from .log import describe, warn_once

if TYPE_CHECKING:
    from torch.nn import Module

    from megatron.core.transformer import TransformerConfig

_checked_chunks: weakref.WeakSet[Module] = weakref.WeakSet()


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
            continue
        _checked_chunks.add(chunk)
        # A trainer may have replaced a function since the process groups were set up.
        failures.announce(failures.find_failures(registry.records), is_strict=False)
        for module in _one_module_of_each_class(chunk):
            for fix in registry.fixes().values():
                for place in _find_bypassed_places(fix, module):
                    gate.warn_left_alone(fix.id, _describe_bypass(place))


def _one_module_of_each_class(chunk: Module) -> list[Module]:
    configured = [module for module in chunk.modules() if "config" in vars(module)]
    return list({type(module): module for module in configured}.values())


def _find_bypassed_places(fix: Fix, module: Module) -> Iterator[Place]:
    class_names = [each.__name__ for each in type(module).__mro__]
    for target in fix.targets:
        if target.runs_in not in class_names or target.wrap.__module__ in registry.entered:
            continue
        wrapped = [place for place in target.places if _is_wrapped(place)]
        if wrapped and _may_meet_bug(fix, vars(module)["config"]):
            yield wrapped[0]


def _is_wrapped(place: Place) -> bool:
    attempt = registry.attempts.get(place)
    return attempt is not None and attempt.state.name == registry.APPLIED


def _may_meet_bug(fix: Fix, config: TransformerConfig) -> bool:
    settings = dict(vars(config))
    settings["num_experts"] = settings.get("num_moe_experts")
    versions = {name: projects.version(name) for name in (triggers.CORE, triggers.TE)}
    found = triggers.meets_bug(fix, settings, versions)
    return bool(found.value or found.unknowns)


def _describe_bypass(place: Place) -> str:
    return (
        f"This run's settings can meet the bug, but its training step did not call "
        f"{place}, where the fix acts. The trainer runs its own code there, which the fix "
        "does not reach. Check that code for the bug."
    )


TARGET = Target(wrap, "megatron.core.distributed.finalize_model_grads:finalize_model_grads()")
