"""The `mcore-fixes` command: running a subcommand, and how it ends."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from typing import Sequence

from ..bundle import PatchError
from ..engine import reports, settings
from . import arguments
from .output import complain

FAILED = 2  # the exit status of a failure of our own, since 1 means a finding


def main(argv: Sequence[str] | None = None) -> int:
    try:
        parsed = arguments.parse(sys.argv[1:] if argv is None else argv)
        reports.stop()
        os.environ.pop(settings.STRICT, None)  # we report every problem, and not only the first
        for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that nothing is left behind
            signal.signal(number, lambda received, frame: sys.exit(128 + received))
        return int(parsed.run(parsed))
    except PatchError as error:
        complain(error)
        return 1
    except OSError as error:
        complain(error)
    except MemoryError:
        complain("the memory ran out before there was an answer. Give the command more.")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:  # whose text could quote the input
        where = "".join(traceback.format_tb(error.__traceback__))
        complain(
            f"there is no answer, because of a bug in mcore-fixes:\n{where}{type(error).__name__}"
        )
    return FAILED
