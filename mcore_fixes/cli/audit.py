"""`mcore-fixes audit`."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import NamedTuple

from .. import projects, recipe
from ..audit import DEPENDS, EXPOSED, NOT_EXPOSED, judge
from ..engine import registry, settings
from ..fix import Fix
from ..recipe import flags
from ..recipe.settings import FORMS, Unreadable
from ..triggers import CORE, TE
from .output import complain, say, say_beside

UNREADABLE = 2  # the exit status, as for wrong arguments
INDENT = 14


class Judged(NamedTuple):
    fix: Fix
    verdict: str
    because: str


def run(arguments: Namespace) -> int:
    versions = {
        CORE: arguments.release or projects.version(CORE),
        TE: arguments.transformer_engine or projects.version(TE),
    }
    try:
        if bool(arguments.path) == bool(arguments.flags):
            raise Unreadable(f"give one file or folder, or flags. {FORMS}")
        found = recipe.read(arguments.path) if arguments.path else flags.read(arguments.flags)
        if versions[CORE] is None:
            raise Unreadable("megatron-core is not installed, so give the run's with --release X.Y")
    except (Unreadable, OSError) as error:
        why = f"{error.strerror}. {FORMS}" if isinstance(error, OSError) else error
        complain(f"cannot audit {arguments.path or 'that'}: {why}")
        return UNREADABLE

    judged = [Judged(fix, *judge(fix, found, versions)) for fix in registry.fixes().values()]
    judged.sort(key=lambda each: [EXPOSED, DEPENDS, NOT_EXPOSED].index(each.verdict))
    if arguments.json:
        results = [{"id": j.fix.id, "verdict": j.verdict, "because": j.because} for j in judged]
        say(json.dumps({"versions": versions, "results": results}, indent=2))
    else:
        say(", ".join(f"{name} {version}" for name, version in versions.items() if version))
        _print(judged)
    return int(any(each.verdict == EXPOSED for each in judged))


def _print(judged: list[Judged]) -> None:
    for fix, verdict, because in judged:
        if verdict == EXPOSED:
            say(f"{EXPOSED}: {fix.id}")
            say_beside("  because", because, INDENT)
            say_beside("  effect", fix.symptom, INDENT)
            upstream = "not fixed in any release" if fix.upstream == "pending" else fix.upstream
            say_beside("  upstream", upstream, INDENT)
            say_beside("  checkpoint", fix.checkpoints, INDENT)
            if fix.opt_in:
                say_beside("  opt-in", f"To turn it on, set {settings.ENABLE}={fix.id}.", INDENT)
        elif verdict == DEPENDS:
            say(f"{DEPENDS}: {fix.id}")
            say_beside("  because", because, INDENT)
    spared = sum(each.verdict == NOT_EXPOSED for each in judged)
    say(f"{NOT_EXPOSED}: {spared} fixes")
