"""Run `verify` and the upstream-style tests on real releases, and check the declared ranges.

    ./dev matrix [ID ...] [PROJECT==VERSION ...]

Updates those cells of docs/results.json, and the tables that are made from it.
"""

from __future__ import annotations

import json
import sys
from typing import Any, Iterator

from mcore_fixes import verify

from . import results, selection
from .check_patches import prove, run_tests
from .environments import can_test, is_affected
from .selection import Batch

NOT_RUN = "not run"


def verdicts(batch: Batch) -> tuple[dict[str, Any], list[str]]:
    """The row of `verify` for each fix that is tried, and what disagrees with the declarations."""
    release = batch.release
    # Otherwise all of them, so that a range which starts too late is caught too.
    tried = [fix for fix in batch.fixes if "old" not in release.marks or is_affected(fix, release)]
    if not tried:
        return {}, []
    done = batch.setup.run("-m", "mcore_fixes", "verify", "--json", *(fix.id for fix in tried))
    found = json.loads(done.stdout)["results"]
    rows = {row["id"]: row for row in found if row["project"] == batch.subject.project}
    problems = []
    for fix in tried:
        declared = verify.CURED if is_affected(fix, release) else verify.NOT_AFFECTED
        if rows[fix.id]["verdict"] != declared:
            problems.append(f"{fix.id} should be {declared}, but: {rows.pop(fix.id)}")
    return rows, problems


def measure(batch: Batch, with_tests: bool, with_patches: bool) -> Iterator[str]:
    """Record each cell that is as declared, and yield what is not."""
    rows, problems = verdicts(batch)
    yield from problems
    testable = [fix for fix in batch.fixes if with_tests and can_test(fix, batch.release)]
    tested = [fix for fix in testable if rows.get(fix.id, {}).get("with_fix")]
    outcomes = run_tests(batch.setup, tested) if tested else {}
    for fix in batch.fixes:
        cell = {"verdict": rows.get(fix.id, {}).get("verdict", NOT_RUN), "torch": batch.torch}
        outcome = outcomes.get(fix.id, {})
        if "failures" in outcome:
            yield f"{fix.id}: {outcome['failures']}"
        elif not any(problem.startswith(f"{fix.id} ") for problem in problems):
            if outcome:
                cell["tests"] = [outcome.get(kind, 0) for kind in ("passed", "skipped")]
            results.update(fix.id, str(batch.release), **cell)
    if with_patches and not problems:
        yield from prove(batch, with_tests, outcomes)


def main() -> int:
    parser = selection.parser(__doc__)
    parser.add_argument("--verify-only", action="store_true", help="run no tests")
    parser.add_argument("--patches", action="store_true", help="also do what check_patches does")
    arguments = parser.parse_args()
    return selection.report(
        selection.named(arguments.chosen),
        lambda batch: list(measure(batch, not arguments.verify_only, arguments.patches)),
    )


if __name__ == "__main__":
    sys.exit(main())
