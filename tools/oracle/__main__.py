"""Prints each case's verdict as JSON. Without any, each line of standard input names one."""

import argparse
import json
import os
import sys
from pathlib import Path

from mcore_fixes.ranks.placement import ON_GLOO

from . import check, prepare
from .options import case_of

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("names", nargs="*", metavar="CASE")
    parser.add_argument("--keep-in", type=Path, metavar="DIR", help="for each case's records")
    arguments = parser.parse_args()
    os.environ.update(ON_GLOO if arguments.backend == "gloo" else {}, TORCHDYNAMO_DISABLE="1")
    verdicts = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the frameworks print there too
    if arguments.backend == "gloo":  # whose ranks are forked
        prepare(arguments.backend)
    for name in map(str.strip, arguments.names or sys.stdin):
        folder = arguments.keep_in / name if arguments.keep_in else None
        verdict = check(case_of(name), arguments.backend, folder)
        print(json.dumps(verdict._asdict(), default=sorted), file=verdicts)
