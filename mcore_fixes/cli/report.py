"""`mcore-fixes report`."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Iterable

from .. import report
from ..engine import registry, settings
from ..engine.ranks import format_ranks
from ..report import Findings, Summary
from .output import complain, say, say_beside

MOST_NAMED = 5  # of the files that cannot be read
ID_COLUMN = 30


def run(arguments: Namespace) -> int:
    summary = report.merge_folder(arguments.folder)
    for name, why in list(summary.unreadable.items())[:MOST_NAMED]:
        complain(f"left out {name}, which cannot be read: {why}")
    if not summary.file_count:
        complain(
            f"{arguments.folder} holds no report that can be read. Set {settings.REPORT} to a "
            "folder in the job, and import the plugin there."
        )
        return 1
    if arguments.json:
        say(json.dumps(_as_json(summary)))
    else:
        _print(summary)
    return 1 if summary.failed or summary.unreadable else 0


def _as_json(summary: Summary) -> dict[str, object]:
    def with_reasons(findings: Findings[str]) -> list[dict[str, object]]:
        return [
            {"id": fix_id, "reason": reason, "ranks": sorted(ranks)}
            for (fix_id, reason), ranks in sorted(findings.items())
        ]

    return {
        "ranks": sorted(summary.ranks),
        "jobs": summary.job_count,
        "world_size": summary.world_size,
        "missing": summary.missing,
        "unfinished": sorted(summary.unfinished),
        "versions": {name: sorted(found) for name, found in sorted(summary.versions.items())},
        "fired": [
            {
                "id": fix_id,
                "only_observed": only_observed,
                "hits": summary.hits[fix_id, only_observed],
                "ranks": sorted(ranks),
            }
            for (fix_id, only_observed), ranks in sorted(summary.fired.items())
        ],
        "details": {
            fix_id: {
                "messages": sorted(summary.messages[fix_id]),
                "checkpoints": _checkpoints(fix_id),
            }
            for fix_id, _ in sorted(summary.fired)
        },
        "uncounted": [
            {"id": fix_id, "only_observed": only_observed, "ranks": sorted(ranks)}
            for (fix_id, only_observed), ranks in sorted(summary.uncounted.items())
        ],
        "left_alone": with_reasons(summary.left_alone),
        "off": sorted(summary.off),
        "failed": with_reasons(summary.failed),
        "unreadable": list(summary.unreadable),
    }


def _print(summary: Summary) -> None:
    versions = [f"{n} {' and '.join(sorted(v))}" for n, v in sorted(summary.versions.items())]
    say(f"{_where(summary.ranks)}: {', '.join(versions)}")
    if summary.job_count > 1:
        say(
            f"The folder holds the files of {summary.job_count} jobs, or attempts of one, and they "
            "are added up here. Give each its own folder."
        )
    if summary.missing:
        say(f"There is no file from {_where(summary.missing)}. What fired there is not known.")

    for (fix_id, only_observed), ranks in sorted(summary.fired.items()):
        verb, hits = "observed" if only_observed else "acted", summary.hits[fix_id, only_observed]
        say_beside(fix_id, f"{verb} {hits:,} times on {_where(ranks)}", ID_COLUMN)
        for message in sorted(summary.messages[fix_id]):
            say_beside("  it said", message, ID_COLUMN)
        say_beside("  checkpoints", _checkpoints(fix_id), ID_COLUMN)
    for (fix_id, only_observed), ranks in sorted(summary.uncounted.items()):
        if only_observed:
            text = f"off, cannot observe on {_where(ranks)}. The run may have met this bug."
        else:
            text = f"active, cannot count on {_where(ranks)}. It may have changed results."
        say_beside(fix_id, text, ID_COLUMN)
    for (fix_id, reason), ranks in sorted(summary.left_alone.items()):
        say_beside(fix_id, f"left something alone on {_where(ranks)}: {reason}", ID_COLUMN)
    for (fix_id, reason), ranks in sorted(summary.failed.items()):
        say_beside(fix_id, f"failed on {_where(ranks)}: {reason}", ID_COLUMN)
    if not summary.fired and summary.has_seen_everything:
        say("no fix fired")
    elif not summary.fired:
        say(f"No hit was counted in these files{'' if summary.is_finished else ' so far'}.")
    _print_limits(summary)


def _print_limits(summary: Summary) -> None:
    if summary.off:
        say_beside("Off, and so saw nothing:", ", ".join(sorted(summary.off)), ID_COLUMN)
    if not summary.is_finished:
        say(
            f"The job is still running on {_where(summary.unfinished)}, or was killed. The true "
            "counts may be up to twice as high."
        )
    if summary.ranks and summary.world_size is None:
        say("The files do not give the job's size, so higher ranks may be missing.")
    if summary.unreadable:
        say(f"{len(summary.unreadable)} files could not be read.")


def _checkpoints(fix_id: str) -> str:
    fix = registry.fixes().get(fix_id)
    return fix.checkpoints if fix else "This version of mcore-fixes does not know that fix."


def _where(ranks: Iterable[int]) -> str:
    in_order = sorted(ranks)
    return format_ranks(in_order) if in_order else "a process without a rank"
