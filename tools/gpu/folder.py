"""The folder that a run writes as it goes, and the commands whose output goes there."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from ..environments import ROOT

RESULTS, LOG = "results.jsonl", "log.txt"


class Folder:
    """It gets one line of `RESULTS` for each result, and all output in `LOG`."""

    def __init__(self, path: Path, deadline: float, machine: dict[str, Any]) -> None:
        self.path, self.machine = path, machine
        self.end = time.monotonic() + deadline
        self._lock = threading.Lock()
        path.mkdir(parents=True, exist_ok=True)

    def add(self, kind: str, name: str, **facts: Any) -> None:
        row = {"kind": kind, "name": name, **facts, "machine": self.machine}
        self._append(RESULTS, json.dumps(row) + "\n")
        shown = ", ".join(f"{key}: {value}" for key, value in facts.items() if value)
        print(f"{name}: {shown}\n", end="", flush=True)  # in one write, since threads share it

    def run_module(self, *arguments: Any) -> str:
        """What `python -m` printed. At the deadline it is stopped, with all that it has started."""
        if time.monotonic() >= self.end:
            raise TimeoutError
        command = [sys.executable, "-m", *map(str, arguments)]
        printed = ""
        with tempfile.TemporaryFile("w+", errors="replace") as errors, subprocess.Popen(
            command,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                printed = process.communicate(timeout=self.end - time.monotonic())[0]
            except subprocess.TimeoutExpired:
                raise TimeoutError from None
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                errors.seek(0)
                self._append(LOG, f"\n===== {' '.join(command[2:])}\n{errors.read()}{printed}")
        return printed

    def _append(self, name: str, text: str) -> None:
        with self._lock, open(self.path / name, "a") as file:
            file.write(text)


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (path / RESULTS).read_text().splitlines()]
