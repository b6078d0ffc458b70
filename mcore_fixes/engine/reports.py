"""The file in which a process says what fired in it, if MCORE_FIXES_REPORT names a folder."""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress
from typing import Any

from .. import projects
from ..version import __version__
from . import log, registry, settings, states
from .attempts import name_attempt
from .registry import FAILED, Record, State, Topic

FORMAT = 1  # keys may be added under the same number
PREFIX = "mcore-fixes-"


class Report:
    """Of this process alone: a forked loader worker starts a new one."""

    def __init__(self, folder: str) -> None:
        self.process = f"{os.getpid()}-{os.urandom(6).hex()}"
        self.path = os.path.join(folder, f"{PREFIX}{self.process}.json")
        self.job: str | None = None  # once this process has joined one
        self.inherited_hits = {fix_id: each.hits for fix_id, each in registry.records.items()}
        self.position: log.Position | None = None
        self.has_file = False

    def count_hits(self, fix_id: str) -> int:
        return registry.records[fix_id].hits - self.inherited_hits.get(fix_id, 0)

    def write(self, is_final: bool = False) -> None:
        temporary = f"{self.path}.{os.urandom(3).hex()}"
        try:
            import json

            if not self.has_file and _is_child_process():  # a forked one runs no `atexit`
                from multiprocessing.util import Finalize

                Finalize(None, self.write, kwargs={"is_final": True}, exitpriority=0)
            self.has_file = True
            content = json.dumps(self._content(is_final))
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(temporary, "w") as file:
                file.write(content)
            os.replace(temporary, self.path)
        except Exception as error:  # nothing here is worth a job
            message = f"{settings.REPORT}: could not write the report: {log.describe(error)}"
            log.warn_once(message, key=Report)
            with suppress(OSError):
                os.remove(temporary)

    def _content(self, is_final: bool) -> dict[str, Any]:
        # The process group may be gone by the end, and knows better than the launcher.
        self.position = log.position_from_torch() or self.position or log.find_position()
        return {
            "format": FORMAT,
            "rank": self.position.rank if self.position else None,
            "world_size": self.position.world_size if self.position else None,
            "host": os.uname().nodename,
            "job": self.job,
            "process": self.process,
            "worker": self.job is None and _is_child_process(),
            "final": is_final,
            "versions": {"mcore-fixes": __version__, **projects.installed()},
            "fixes": {
                fix_id: self._entry(registry.records[fix_id], state)
                for fix_id, state in states.all_states().items()
            },
        }

    def _entry(self, record: Record, state: State) -> dict[str, Any]:
        hits = self.count_hits(record.fix.id)
        is_blind = record.only_observes and states.state_of_wrappers(record.fix).name == FAILED
        details = {
            "reason": state.reason if state.name == FAILED else None,
            "off": record.mode is registry.Mode.DISABLE or is_blind,
            "messages": record.messages if hits else None,
            "left_alone": state.texts_about(Topic.SKIPPED),
            "uncounted": bool(state.texts_about(Topic.UNCOUNTED)),
        }
        # Most fixes have nothing to add, and a large job has ten thousand of these files.
        return {"state": state.name, "hits": hits, **{k: v for k, v in details.items() if v}}


_current: Report | None = None


def start() -> None:
    global _current
    folder = os.environ.get(settings.REPORT, "").strip()
    if settings.is_set(settings.REPORT) and _current is None:
        _current = Report(os.path.abspath(os.path.expanduser(folder)))
        os.register_at_fork(after_in_child=_start_anew)
        atexit.register(_write_at_exit)


def stop() -> None:
    """For our own commands, whose reproducers meet bugs on purpose."""
    global _current
    _current = None
    os.environ.pop(settings.REPORT, None)


def write() -> None:
    if _current:
        _current.write()


def join_job() -> None:
    if _current:
        with suppress(RuntimeError):  # torch's store is gone, and the file then names no job
            _current.job, _ = name_attempt(os.getpid())
        _current.write()


def note_hit(fix_id: str, is_news: bool) -> None:
    """Write at hits 1, 2, 4 and so on, so that a killed job leaves at least half its count."""
    if _current:
        count = _current.count_hits(fix_id)
        is_power_of_two = count & (count - 1) == 0
        if is_news or is_power_of_two:
            _current.write()


def _start_anew() -> None:
    global _current
    if _current:
        _current = Report(os.path.dirname(_current.path))


def _write_at_exit() -> None:
    if _current and (_current.has_file or _is_a_rank()):
        _current.write(is_final=True)


def _is_child_process() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _is_a_rank() -> bool:
    """Helpers inherit a rank's variables, and launchers import torch."""
    if log.position_from_torch():
        return True
    trainers = [each.package for name, each in projects.PROJECTS.items() if name != "torch"]
    trains = any(package in sys.modules for package in trainers)
    return trains and log.find_position() is not None and not _is_child_process()
