"""python -m tools.oracle [BACKEND [CASE ...]]

Prints each case's verdict as JSON. Without any, each line of standard input names one.
"""

import json
import os
import sys

from mcore_fixes.ranks.placement import ON_GLOO

from . import check, prepare
from .options import case_of

if __name__ == "__main__":
    backend = sys.argv[1] if sys.argv[1:] else "gloo"
    os.environ.update(ON_GLOO if backend == "gloo" else {}, TORCHDYNAMO_DISABLE="1")
    verdicts = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the frameworks print there too
    prepare(backend)
    for line in sys.argv[2:] or sys.stdin:
        verdict = check(case_of(line.strip()), backend)
        print(json.dumps(verdict._asdict(), default=sorted), file=verdicts)
