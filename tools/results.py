"""docs/results.json: what was measured, a cell for each fix on each release."""

from __future__ import annotations

import fcntl
import json
from pathlib import Path
from typing import Any, Dict

from mcore_fixes.engine import registry

from . import fingerprints

FILE = Path(__file__).parents[1] / "docs" / "results.json"
MODELS_ON_GPUS = FILE.with_name("models-on-gpus.json")
Results = Dict[str, Dict[str, Dict[str, Any]]]  # by fix id, then by PROJECT==VERSION


def read() -> Results:
    """Only the cells that were measured on today's code."""
    stored: Results = json.loads(FILE.read_text())
    return {
        fix.id: {
            release: cell
            for release, cell in stored.get(fix.id, {}).items()
            if cell.get("code") == fingerprints.of_fix(fix)
        }
        for fix in registry.fixes().values()
    }


def read_models_on_gpus() -> Results:
    """By the kind of result, then by PROJECT==VERSION, then by the case."""
    results: Results = json.loads(MODELS_ON_GPUS.read_text())
    return results


def update(fix_id: str, release: str, **facts: Any) -> None:
    """Change these facts of one cell. A cell is one line, so that git merges and shows them."""
    with open(FILE, "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # several measurements may run at once
        results = json.load(file)
        code = fingerprints.of_fix(registry.fixes()[fix_id])
        current = {r: c for r, c in results.get(fix_id, {}).items() if c.get("code") == code}
        current.setdefault(release, {}).update(facts, code=code)
        results[fix_id] = current
        rows = []
        for id_, cells in sorted(results.items()):
            lines = (f'  "{r}": {json.dumps(c, sort_keys=True)}' for r, c in sorted(cells.items()))
            rows.append(f' "{id_}": {{\n' + ",\n".join(lines) + "\n }")
        file.seek(0)
        file.write("{\n" + ",\n".join(rows) + "\n}\n")
        file.truncate()
