"""docs/results.json: what was measured, a cell for each fix on each release."""

from __future__ import annotations

import fcntl
import json
from pathlib import Path
from typing import Any, Dict

FILE = Path(__file__).parents[1] / "docs" / "results.json"
Results = Dict[str, Dict[str, Dict[str, Any]]]  # by fix id, then by PROJECT==VERSION


def read() -> Results:
    results: Results = json.loads(FILE.read_text())
    return results


def update(fix_id: str, release: str, **facts: Any) -> None:
    """Change these facts of one cell. A cell is one line, so that git merges and shows them."""
    with open(FILE, "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # several measurements may run at once
        results = json.load(file)
        results.setdefault(fix_id, {}).setdefault(release, {}).update(facts)
        rows = []
        for id_, cells in sorted(results.items()):
            lines = (f'  "{r}": {json.dumps(c, sort_keys=True)}' for r, c in sorted(cells.items()))
            rows.append(f' "{id_}": {{\n' + ",\n".join(lines) + "\n }")
        file.seek(0)
        file.write("{\n" + ",\n".join(rows) + "\n}\n")
        file.truncate()
