"""`mcore-fixes report`: the files of a job's ranks, merged."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from ..engine import settings, states
from ..engine.log import describe
from ..engine.ranks import compact
from ..engine.reports import FORMAT, PREFIX
from .output import say


class File(NamedTuple):
    rank: int | None  # None outside a distributed job
    versions: dict[str, str]
    fixes: list[tuple[str, str, int, str]]  # those that fired or failed: id, state, hits, reason


def run(arguments: Namespace) -> int:
    files, unreadable = [], {}
    for path in sorted(arguments.folder.iterdir()):
        if path.name.startswith(PREFIX) and path.suffix == ".json":
            try:
                files.append(_read(path))
            except (
                OSError,
                ValueError,
                LookupError,
                TypeError,
                AttributeError,
                RecursionError,
            ) as error:
                unreadable[path.name] = describe(error)
    for name, why in list(unreadable.items())[:5]:
        print(f"mcore-fixes: left out {name}, which cannot be read: {why}", file=sys.stderr)
    if not files:
        print(
            f"mcore-fixes: {arguments.folder} holds no report. Set {settings.REPORT} to a folder "
            "in the job, and import the plugin there.",
            file=sys.stderr,
        )
        return 1
    merged = {**_merged(files), "unreadable": list(unreadable)}
    if arguments.json:
        say(json.dumps(merged))
    else:
        _print(merged)
    return int(bool(merged["failed"] or unreadable))


def _read(path: Path) -> File:
    content = json.loads(path.read_bytes())
    if content["format"] != FORMAT:
        raise ValueError(f"it has format {content['format']}; use the mcore-fixes that wrote it")
    fixes = [
        (fix_id, str(each["state"]), int(each["hits"]), str(each.get("reason", "")))
        for fix_id, each in content["fixes"].items()
        if each["hits"] or each["state"] == states.FAILED
    ]
    versions = {name: str(version) for name, version in content["versions"].items()}
    return File(None if content["rank"] is None else int(content["rank"]), versions, fixes)


def _merged(files: list[File]) -> dict[str, Any]:
    hits: Counter[tuple[str, bool]] = Counter()
    fired, failed, versions = defaultdict(list), defaultdict(list), defaultdict(set)
    for file in files:
        for name, version in file.versions.items():
            versions[name].add(version)
        for fix_id, state, count, reason in file.fixes:
            if count:
                hits[fix_id, state == states.DISABLED] += count
                fired[fix_id, state == states.DISABLED].append(file)
            if state == states.FAILED:
                failed[fix_id, reason].append(file)
    return {
        "ranks": _ranks(files),
        "versions": {name: sorted(found) for name, found in sorted(versions.items())},
        "fired": [
            {"id": key[0], "only_observed": key[1], "hits": hits[key], "ranks": _ranks(fired[key])}
            for key in sorted(fired)
        ],
        "failed": [
            {"id": i, "reason": why, "ranks": _ranks(failed[i, why])} for i, why in sorted(failed)
        ],
    }


def _ranks(files: list[File]) -> list[int]:
    return sorted({file.rank for file in files if file.rank is not None})


def _print(merged: dict[str, Any]) -> None:
    def where(entry: dict[str, Any]) -> str:
        return compact(entry["ranks"]) if entry["ranks"] else "a process without a rank"

    versions = ", ".join(f"{name} {' and '.join(v)}" for name, v in merged["versions"].items())
    say(f"{where(merged)}: {versions}")
    for each in merged["fired"]:
        what = "observed" if each["only_observed"] else "acted"
        say(f"{each['id']:<30}{what:<10}{each['hits']:>12,} times on {where(each)}")
    if not merged["fired"]:
        say("no fix fired")
    for each in merged["failed"]:
        say(f"{each['id']:<30}failed on {where(each)}: {each['reason']}")
    if merged["unreadable"]:
        say(f"{len(merged['unreadable'])} files could not be read")
