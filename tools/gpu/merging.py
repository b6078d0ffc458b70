"""Bringing a run's folder into the docs."""

from __future__ import annotations

import json
from pathlib import Path

from mcore_fixes.engine import registry

from .. import docs, fingerprints, results
from .folder import RESULTS, read_rows


def merge(path: Path) -> None:
    if not (path / RESULTS).is_file():
        raise SystemExit(f"{path} has no {RESULTS}. Name the folder that --out was given.")
    rows = read_rows(path)
    if not all(row["machine"] for row in rows):
        raise SystemExit(f"{path} holds a rehearsal on gloo, which does not go into the docs.")
    of_models = results.read_models_on_gpus()
    for row in rows:
        kind, name, release = row.pop("kind"), row.pop("name"), row.pop("release")
        row.update(row.pop("machine"))
        if kind == "fix" and row.pop("code") != fingerprints.of_fix(registry.fixes()[name]):
            print(f"{name} has changed since that run, so its result is left out.")
        elif kind == "fix":
            row.pop("seconds", None)
            results.update(name, release, nccl=row)
        else:
            of_models.setdefault(kind, {}).setdefault(release, {})[name] = row
    results.MODELS_ON_GPUS.write_text(json.dumps(of_models, indent=1) + "\n")
    docs.write()
