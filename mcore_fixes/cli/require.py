"""What `--require` asks of `status` and `verify` alike."""

from __future__ import annotations

import argparse
from typing import Sequence

from .. import projects
from ..engine import registry, settings, states
from ..engine.registry import NOT_NEEDED, Topic
from ..fix import Fix

CORE = "megatron-core"


def parse_names(typed: str) -> list[str]:
    known = [*registry.fixes(), *projects.PROJECTS, settings.ALL]
    names = [settings.normalize_id(name) for name in typed.split(",")]
    for name in names:
        if name not in known:
            message = settings.describe_unknown_id(name, known, kind="fix or project")
            raise argparse.ArgumentTypeError(message)
    return names


def required_projects(names: Sequence[str]) -> list[str]:
    with_core = [CORE if name == settings.ALL else name for name in names]
    return [name for name in dict.fromkeys(with_core) if name in projects.PROJECTS]


def named_fixes(names: Sequence[str]) -> list[Fix]:
    return [fix for fix in registry.fixes().values() if fix.id in names]


def default_fixes(names: Sequence[str]) -> list[Fix]:
    """What `all` adds: each fix that is for an installed project."""
    if settings.ALL not in names:
        return []
    fixes = [fix for fix in registry.fixes().values() if fix.id not in names]
    return [fix for fix in fixes if any(map(projects.folder, fix.affected))]


def is_spared(fix: Fix) -> bool:
    """Whether the installed code is known not to have the bug, be the fix on or off."""
    state = states.state_of_wrappers(fix)
    return state.name == NOT_NEEDED and not state.texts_about(Topic.UNMEASURED)


def fixes_of_projects(names: Sequence[str]) -> list[Fix]:
    """What a project's name adds in `status`."""
    installed = {name for name in names if name in projects.PROJECTS and projects.folder(name)}
    fixes = [fix for fix in registry.fixes().values() if fix.id not in names]
    return default_fixes(names) or [fix for fix in fixes if installed & fix.affected.keys()]


def problems_with_variables(names: Sequence[str]) -> list[str]:
    """Under `all` they are errors: the fix that was meant is not as its user thinks."""
    return settings.describe_mistakes(registry.fixes()) if settings.ALL in names else []
