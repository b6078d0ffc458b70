"""The file in which a process says what fired in it, if MCORE_FIXES_REPORT names a folder."""

from __future__ import annotations

import atexit
import os
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

from .. import projects
from . import settings, states
from .log import describe, rank, warn_once

FORMAT = 1
PREFIX = "mcore-fixes-"


class Report:
    """Of this process alone: a forked loader worker starts a new one."""

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, f"{PREFIX}{os.getpid()}-{os.urandom(6).hex()}.json")
        self.inherited = Counter(states.hits)
        self.rank: int | None = None
        self.is_begun = False

    def note_hit(self, fix_id: str) -> None:
        """Write at hits 1, 2, 4 and so on, so that a killed job leaves at least half its count."""
        count = states.hits[fix_id] - self.inherited[fix_id]
        if count & (count - 1) == 0:
            if not self.is_begun and _is_child():  # a forked one runs no `atexit`
                from multiprocessing.util import Finalize

                Finalize(None, self.write, exitpriority=0)
            self.write()

    def write(self) -> None:
        self.is_begun = True
        partial = f"{self.path}.{os.urandom(3).hex()}"
        try:
            import json

            content = json.dumps(self._content())
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(partial, "w") as file:
                file.write(content)
            os.replace(partial, self.path)
        except Exception as error:  # nothing here is worth a job
            warn_once(
                f"{settings.REPORT}: could not write the report: {describe(error)}", key=Report
            )
            with suppress(OSError):
                os.remove(partial)

    def _content(self) -> dict[str, Any]:
        from .. import __version__

        self.rank = rank() if self.rank is None else self.rank  # the group may be gone by the end
        fixes: dict[str, Any] = {}
        for fix_id, (state, reason, _) in states.of_all().items():
            fixes[fix_id] = {"state": state, "hits": states.hits[fix_id] - self.inherited[fix_id]}
            fixes[fix_id].update({"reason": reason} if state == states.FAILED else {})
        versions = {"mcore-fixes": __version__, **projects.installed()}
        about = {"format": FORMAT, "rank": self.rank, "host": os.uname().nodename}
        return {**about, "versions": versions, "fixes": fixes}


current: Report | None = None


def start() -> None:
    global current
    folder = os.environ.get(settings.REPORT, "").strip()
    if folder and current is None:
        current = Report(os.path.abspath(os.path.expanduser(folder)))
        os.register_at_fork(after_in_child=_start_anew)
        atexit.register(_at_exit)


def stop() -> None:
    """For our own commands, whose reproducers meet faults on purpose."""
    global current
    current = None
    os.environ.pop(settings.REPORT, None)


def _start_anew() -> None:
    global current
    current = current and Report(os.path.dirname(current.path))


def _at_exit() -> None:
    if current and (current.is_begun or _is_a_rank()):
        current.write()


def _is_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _is_a_rank() -> bool:
    """Helpers inherit a rank's variables, and launchers import torch."""
    with suppress(Exception):
        if sys.modules["torch.distributed"].is_initialized() is True:
            return True
    trains = any(
        p.package in sys.modules for name, p in projects.PROJECTS.items() if name != "torch"
    )
    return trains and rank() is not None and not _is_child()
