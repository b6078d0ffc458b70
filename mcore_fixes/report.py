"""Merging the files that a job's ranks wrote under MCORE_FIXES_REPORT."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, DefaultDict, NamedTuple, Set, Tuple, TypeVar

from .engine import registry
from .engine.log import describe
from .engine.registry import APPLIED, DISABLED, FAILED
from .engine.reports import FORMAT, PREFIX

LARGEST = 16 * 2**20  # bytes
PROCESS_IN_A_NAME = re.compile(r"\d+-[0-9a-f]{12}")
MOST_RANKS = 1_000_000  # a file that claims more is damaged
# What a file that is damaged, or is some other JSON, can raise as it is read.
READ_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)

T = TypeVar("T")
Findings = DefaultDict[Tuple[str, T], Set[int]]  # the ranks, by a fix's id and one more fact


class Entry(NamedTuple):
    """What one file says about one fix."""

    fix_id: str
    state: str
    hits: int
    reason: str
    is_off: bool
    is_uncounted: bool
    messages: list[str]
    left_alone: list[str]


class File(NamedTuple):
    rank: int | None  # None outside a distributed job
    world_size: int | None
    job: str | None  # files from before 0.4.0 do not say
    process: str
    is_worker: bool | None  # of a data loader, which cannot stand in for its rank
    is_final: bool
    versions: dict[str, str]
    entries: list[Entry]


class Summary:
    def __init__(self) -> None:
        self.file_count = 0
        self.ranks: set[int] = set()
        self.world_size: int | None = None
        self.jobs: defaultdict[tuple[str | None, int | None], Counter[int]] = defaultdict(Counter)
        self.is_finished = True
        self.unfinished: set[int] = set()
        self.versions: defaultdict[str, set[str]] = defaultdict(set)
        self.fired: Findings[bool] = defaultdict(set)  # by whether the fix only observed
        self.hits: Counter[tuple[str, bool]] = Counter()  # with the same keys
        self.messages: defaultdict[str, set[str]] = defaultdict(set)  # by fix
        self.uncounted: Findings[bool] = defaultdict(set)  # by whether the fix only observed
        self.left_alone: Findings[str] = defaultdict(set)  # by the reason
        self.failed: Findings[str] = defaultdict(set)  # by the reason
        self.off: set[str] = set()
        self.unreadable: dict[str, str] = {}  # the error, by the file's name

    @property
    def missing(self) -> list[int]:
        """The ranks without a file, in any job. If no file gives its size, only gaps show."""
        jobs = [(size, set(ranks)) for (_, size), ranks in self.jobs.items()]
        missing: set[int] = set()
        for size, ranks in jobs or [(self.world_size, set())]:
            missing |= set(range(size or max(ranks or self.ranks, default=0))) - ranks
        return sorted(missing)

    @property
    def job_count(self) -> int:
        """Where files do not name their job, a rank that is there twice shows a second one."""
        return sum(max(*ranks.values(), 1) for ranks in self.jobs.values()) or 1

    @property
    def has_seen_everything(self) -> bool:
        gaps = self.uncounted, self.left_alone, self.failed, self.off, self.unreadable, self.missing
        is_of_known_size = self.world_size is not None or not self.ranks
        return self.is_finished and self.job_count == 1 and is_of_known_size and not any(gaps)

    def add(self, file: File) -> None:
        ranks = set() if file.rank is None else {file.rank}
        self.file_count += 1
        self.ranks |= ranks
        if file.world_size:
            self.world_size = max(file.world_size, self.world_size or 0)
        if file.rank is not None and file.is_worker is None:
            files = self.jobs[None, file.world_size]
            has_hits = any(entry.hits for entry in file.entries)  # or else it is no worker's
            files[file.rank] += not has_hits
        elif file.rank is not None and not file.is_worker:
            self.jobs[file.job, file.world_size][file.rank] += 1
        if not file.is_final:
            self.is_finished = False
            self.unfinished |= ranks
        for name, version in file.versions.items():
            self.versions[name].add(version)
        for entry in file.entries:
            key = entry.fix_id, entry.state == DISABLED
            if entry.hits:
                self.fired[key] |= ranks
                self.hits[key] += entry.hits
                self.messages[entry.fix_id].update(entry.messages)
            if entry.is_uncounted:
                self.uncounted[key] |= ranks
            for reason in entry.left_alone:
                self.left_alone[entry.fix_id, reason] |= ranks
            if entry.state == FAILED:
                self.failed[entry.fix_id, entry.reason] |= ranks
            if entry.is_off:
                self.off.add(entry.fix_id)


def merge_folder(folder: Path) -> Summary:
    summary = Summary()
    cannot_count = {fix.id for fix in registry.fixes().values() if not fix.observable}
    by_process: dict[str, list[File]] = defaultdict(list)
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if path.name.startswith(PREFIX) and path.suffix == ".json":
            try:
                file = _read_file(_load(path), path.name, cannot_count)
            except READ_ERRORS as error:
                summary.unreadable[path.name] = describe(error)
            else:
                by_process[file.process].append(file)
    for copies in by_process.values():  # the latest of each
        summary.add(
            max(copies, key=lambda file: (file.is_final, sum(e.hits for e in file.entries)))
        )
    return summary


def _load(path: Path) -> Any:
    if not path.is_file() or path.stat().st_size > LARGEST:
        raise ValueError("a report is a plain file of at most 16 MiB")
    return json.loads(path.read_bytes())


def _read_file(content: dict[str, Any], name: str, cannot_count: set[str]) -> File:
    if content["format"] != FORMAT:
        raise ValueError(f"it has format {content['format']}; use the mcore-fixes that wrote it")
    # 0.2.0 wrote only states and hits. Any fix that was in force and cannot count may have acted.
    is_from_0_2 = "final" not in content
    entries = []
    for fix_id, fields in content["fixes"].items():
        may_have_acted = is_from_0_2 and fix_id in cannot_count and fields["state"] == APPLIED
        has_details = fields.keys() != {"state", "hits"}
        if fields["hits"] or fields["state"] == FAILED or has_details or may_have_acted:
            entry = Entry(
                fix_id=fix_id,
                state=str(fields["state"]),
                hits=int(fields["hits"]),
                reason=str(fields.get("reason", "")),
                is_off=bool(fields.get("off")),
                is_uncounted=may_have_acted or bool(fields.get("uncounted")),
                messages=list(map(str, fields.get("messages", []))),
                left_alone=list(map(str, fields.get("left_alone", []))),
            )
            entries.append(entry)
    named = PROCESS_IN_A_NAME.search(name)
    return File(
        rank=_read_rank(content["rank"]),
        world_size=_read_rank(content.get("world_size")),
        job=str(content["job"]) if content.get("job") else None,
        process=str(content.get("process") or (named[0] if named else name)),
        is_worker=bool(content["worker"]) if "worker" in content else None,
        is_final=bool(content.get("final", True)),
        versions={project: str(version) for project, version in content["versions"].items()},
        entries=entries,
    )


def _read_rank(value: int | None) -> int | None:
    if value is None:
        return None
    if not 0 <= int(value) <= MOST_RANKS:
        raise ValueError(f"{value} is neither a rank nor a number of ranks")
    return int(value)
