"""Reads a case from each line of standard input, and answers with a line of JSON."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import sys
import tempfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any, Callable

from mcore_fixes import cli
from mcore_fixes.ranks.launch import VALUE, launch
from mcore_fixes.ranks.placement import ON_GLOO, Placement

from . import PRETRAINED, Case

DEADLINE = 600


class Broke(Exception):
    pass


def on_ranks(size: int, work: Callable[[], object]) -> list[Any]:
    from mcore_fixes.ranks.joining import join_process_group

    with tempfile.TemporaryDirectory() as folder:
        seats = Placement().seats(size, folder)
        results = launch(partial(join_process_group, "gloo"), work, seats, DEADLINE)
    if failures := [str(each.content) for each in results if each.kind != VALUE]:
        raise Broke(failures[0])
    return [each.content for each in results]


def check(records: Path, original: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["check", str(records), "--against-hf", original, "--json"])
    return {"status": status, **json.loads(output.getvalue())}


def answer(case: Case, records: Path, models: Path) -> dict[str, Any]:
    from . import originals, training

    original = PRETRAINED
    if case.family != "pretrained" or case.original:
        key = zlib.crc32(repr((case.seed, case.original)).encode())
        original = str(models / f"{case.family}-{key}")
        if not os.path.exists(original):
            on_ranks(1, partial(originals.save, case, original))
    outcomes = on_ranks(case.world_size, partial(training.train, case, original, records))
    [result] = on_ranks(1, partial(check, records, original))
    return {**result, "records": str(records), "original": original, "ranks": outcomes}


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ.update(ON_GLOO, CUDA_DEVICE_MAX_CONNECTIONS="1")
    from mcore_fixes.standins import training as training_on_cpu

    training_on_cpu.install()
    from . import training

    training.import_bridge()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(sys.argv[1] if sys.argv[1:] else temporary)
        for number, line in zip(itertools.count(), sys.stdin):
            try:
                found = answer(Case(**json.loads(line)), folder / f"run-{number}", folder)
            except Broke as error:
                found = {"status": None, "error": str(error)}
            print(json.dumps(found), file=answers, flush=True)


if __name__ == "__main__":
    main()
