"""`mcore-fixes audit`."""

from __future__ import annotations

import json
import sys
import textwrap
from argparse import Namespace

from .. import projects, recipe
from ..audit import CORE, DEPENDS, EXPOSED, NOT_EXPOSED, TE, Judgement, judge
from ..engine import registry, settings
from ..fix import Fix
from ..recipe import flags
from ..recipe.settings import FORMS, Unreadable
from .output import say

UNREADABLE = 2  # the exit status, as for wrong arguments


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
        print(f"mcore-fixes: cannot audit {arguments.path or 'that'}: {why}", file=sys.stderr)
        return UNREADABLE

    order = [EXPOSED, DEPENDS, NOT_EXPOSED]
    judged = [(fix, judge(fix, found, versions)) for fix in registry.fixes().values()]
    judged.sort(key=lambda pair: order.index(pair[1].verdict))
    if arguments.json:
        results = [{"id": fix.id, **judgement._asdict()} for fix, judgement in judged]
        say(json.dumps({"versions": versions, "results": results}, indent=2))
    else:
        say(", ".join(f"{name} {version}" for name, version in versions.items() if version))
        _print(judged)
    return int(judged[0][1].verdict == EXPOSED)


def _print(judged: list[tuple[Fix, Judgement]]) -> None:
    for fix, (verdict, because) in judged:
        if verdict == EXPOSED:
            say(f"{EXPOSED}: {fix.id}")
            _line("  because", because)
            _line("  effect", fix.symptom)
            _line(
                "  upstream",
                "not fixed in any release" if fix.upstream == "pending" else fix.upstream,
            )
            _line("  checkpoint", fix.checkpoints)
            if fix.opt_in:
                _line("  opt-in", f"set {settings.ENABLE}={fix.id}")
    depending = [fix.id for fix, (verdict, _) in judged if verdict == DEPENDS]
    spared = sum(verdict == NOT_EXPOSED for _, (verdict, _) in judged)
    _line(f"{DEPENDS}:", f"{', '.join(depending)} (--json says on what)" if depending else "none")
    _line(f"{NOT_EXPOSED}:", f"{spared} fixes")


def _line(label: str, text: str) -> None:
    say(
        textwrap.fill(
            label.ljust(14) + text, 100, subsequent_indent=" " * 14, break_on_hyphens=False
        )
    )
