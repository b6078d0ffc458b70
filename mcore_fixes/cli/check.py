"""`mcore-fixes check`."""

from __future__ import annotations

import json
import math
import sys
import time
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from .output import complain, make_safe, say

if TYPE_CHECKING:
    from ..check.result import Result


class ProgressLine:
    """On standard error, once the work has taken long enough to wonder about it."""

    def __init__(self) -> None:
        self.next_time = time.monotonic() + 2

    def __call__(self, text: str) -> None:
        if time.monotonic() > self.next_time:
            self.next_time = time.monotonic() + 2
            print(make_safe(text, sys.stderr), file=sys.stderr, flush=True)


def run(arguments: Namespace) -> int:
    # The other commands do without numpy, which takes a while to load.
    from .. import check
    from . import check_output

    try:
        if arguments.against_hf is None:
            result = check.judge(arguments.folder, arguments.against, ProgressLine())
        else:
            model = arguments.against_hf, arguments.trust_remote_code
            result = check.judge_against_hf(arguments.folder, *model, ProgressLine())
    except OSError as error:
        result = check.Result(cannot_judge=[f"A record cannot be read: {error}."])
    except MemoryError:
        needed = "2 GB, and with --against-hf also 8 bytes for each weight of a layer"
        result = check.Result(cannot_judge=[f"The memory ran out. Give it {needed}."])
    if arguments.json:
        say(json.dumps(_as_json(result)))
        for reason in result.cannot_judge:
            complain(reason)
    else:
        is_original = arguments.against_hf is not None
        check_output.print_result(result, is_original or bool(arguments.against), is_original)
    return result.exit_status


def _as_json(result: Result) -> dict[str, object]:
    return {
        "ok": result.exit_status == 0,
        "findings": [_without_nan(vars(finding)) for finding in result.findings],
        "not_checked": [each._asdict() for each in result.not_checked],
        "cannot_judge": result.cannot_judge,
        "remarks": result.remarks,
        "sensitivity": result.sensitivity,
        "blocks": [_without_nan(each._asdict()) for each in result.blocks],
    }


def _without_nan(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has no word for those."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }
