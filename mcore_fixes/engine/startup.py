"""What the plugin does once Megatron has set up its process groups, which all ranks do together."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

from .. import projects
from ..fix import Function, Target
from ..version import __version__
from . import failures, hooks, ranks, registry, reports, settings, states
from .log import describe, position_from_torch, warn_once
from .registry import APPLIED, DISABLED, FAILED, WAITING

_has_run = False


def wrap(original: Function) -> Function:
    def initialize_model_parallel(*args: Any, **kwargs: Any) -> Any:
        global _has_run
        result = original(*args, **kwargs)
        position = position_from_torch()
        if position and not _has_run:
            _has_run = True
            _leave_a_trace(position.rank)
            if settings.is_set(settings.CHECK_RANKS):
                ranks.check_ranks()
        return result

    return initialize_model_parallel


def _leave_a_trace(rank: int) -> None:
    try:
        hooks.catch_up()
        failures.announce(failures.find_failures(registry.records), is_strict=False)
        reports.join_job()
        if rank == 0:
            # Not through the logger: this is no warning, and trainers filter out all below those.
            print(_summary(), file=sys.stderr, flush=True)
    except Exception as error:
        warn_once(f"The plugin could not write its line at start-up: {describe(error)}.")


def _summary() -> str:
    installed = projects.installed()
    counts = Counter(
        state.name
        for fix_id, state in states.all_states().items()
        if not installed.keys().isdisjoint(registry.records[fix_id].fix.affected)
    )
    return (
        f"mcore-fixes {__version__} on {projects.describe_versions(installed)}: "
        f"{counts[APPLIED]} fixes in force, {counts[WAITING]} waiting for their modules, "
        f"{counts[DISABLED]} off, {counts[FAILED]} failed."
    )


TARGET = Target(wrap, "megatron.core.parallel_state:initialize_model_parallel")
