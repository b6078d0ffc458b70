"""The `mcore-fixes` command: running a subcommand, and how it ends."""

from __future__ import annotations

import signal
import sys
from typing import Sequence

from ..bundle import PatchError
from ..engine import reports
from . import arguments
from .output import complain


def main(argv: Sequence[str] | None = None) -> int:
    parsed = arguments.parse(sys.argv[1:] if argv is None else argv)
    reports.stop()
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that nothing is left behind
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        return int(parsed.run(parsed))
    except (PatchError, OSError) as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
