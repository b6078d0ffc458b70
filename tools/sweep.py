"""Check seeded random cases with the oracle, and shrink each failure to its fewest options.

    ./dev sweep megatron-core==0.16.1 [--cases N] [--seed N] [CASE ...]

A case is its options joined with `+`, as in sp+ep+per-token: see tools/oracle/options.py. Each runs
as the default install has it.
"""

from __future__ import annotations

import argparse
import functools
import json
import random
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator

from mcore_fixes import audit, triggers
from mcore_fixes.engine import registry
from mcore_fixes.recipe import settings
from mcore_fixes.recipe.derived import add_derived

from . import environments
from .environments import FOR_MUON
from .oracle.drawing import draw
from .oracle.options import case_of

FAILURES = ("differs", "broke")
Oracle = Callable[[str], Any]


@contextmanager
def oracle(
    setup: environments.Setup, verbose: bool = False, keep_in: Path | None = None, **variables: str
) -> Iterator[Oracle]:
    """A function from a case's name to its verdict. The release is imported once."""
    keeping = ["--keep-in", str(keep_in)] if keep_in else []
    # Each run names its own folder. With this the wrappers that record go in before ranks fork.
    variables["MCORE_FIXES_RECORD"] = ".work/records"
    with subprocess.Popen(
        [setup.base.interpreter(), "-m", "tools.oracle", *keeping],
        env={**setup.environment(), **variables},
        cwd=environments.ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if verbose else subprocess.DEVNULL,
        text=True,
    ) as process:

        @functools.lru_cache(maxsize=None)
        def verdict(name: str) -> Any:
            print(name, file=process.stdin, flush=True)
            answer = process.stdout and process.stdout.readline()
            if not answer:
                raise RuntimeError(f"the oracle died on {name!r}; --verbose shows why")
            return json.loads(answer)

        yield verdict


def audit_case(name: str, version: str, te: str | None) -> dict[str, set[str]]:
    """By fix, what `audit` says of the case's layouts."""
    layouts = case_of(name), case_of(name).after_resuming()
    defaults = settings.in_release(settings.DEFAULTS, version)
    runs = [add_derived({**defaults, **each.as_arguments()}) for each in layouts]
    versions: triggers.Versions = {triggers.CORE: version, triggers.TE: te or "0"}
    fixes = registry.fixes().values()
    return {fix.id: {audit.judge(fix, run, versions).verdict for run in runs} for fix in fixes}


def false_triggers(name: str, hits: list[str], version: str, te: str | None = None) -> list[str]:
    """The fixes whose hits in that case belie what `audit` says of it."""
    found = []
    for fix_id, said in audit_case(name, version, te).items():
        is_too_narrow = fix_id in hits and said == {audit.NOT_EXPOSED}
        is_too_wide = fix_id not in hits and audit.EXPOSED in said
        if is_too_narrow or is_too_wide:
            found.append(fix_id)
    return found


def random_cases(seed: int, count: int, verdict: Oracle) -> Iterator[str]:
    """Those that Megatron accepts. Half are in bf16, and half of each half have experts."""
    chance = random.Random(seed)
    for number in range(count):
        while True:
            name = draw(chance, is_bf16=number % 2 == 1, has_experts=number % 4 > 1)
            if verdict(name)["kind"] != "refused":
                yield name
                break


def shrunk(name: str, verdict: Oracle) -> str:
    """The same kind of failure, with no option that it can do without."""
    options = name.split("+")
    for option in options:
        fewer = "+".join(each for each in options if each != option)
        if fewer and verdict(fewer)["kind"] == verdict(name)["kind"]:
            return shrunk(fewer, verdict)
    return name


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("release", type=environments.release, metavar="megatron-core==VERSION")
    parser.add_argument("names", nargs="*", metavar="CASE", help="default: random ones")
    parser.add_argument("--cases", type=int, default=200, help="that Megatron accepts")
    parser.add_argument("--transformer-engine", metavar="VERSION", help="default: one that fits")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-shrinking", action="store_true")
    parser.add_argument("--keep-in", type=Path, metavar="DIR", help="for each case's records")
    parser.add_argument("--verbose", action="store_true", help="show the ranks' own output")
    return parser.parse_intermixed_args()


def main() -> int:
    arguments = parse_arguments()
    release = arguments.release
    te = arguments.transformer_engine or environments.TE_FOR_TORCH[release.torch]
    setup = environments.setup_for(release).beside(f"transformer-engine=={te}", *FOR_MUON)
    kinds: Counter[str] = Counter()
    failures = []
    with oracle(setup, arguments.verbose, arguments.keep_in) as verdict:
        for name in arguments.names or random_cases(arguments.seed, arguments.cases, verdict):
            found = verdict(name)
            kinds[found["kind"]] += 1
            print(name, found["kind"], *found["hits"], found["detail"], flush=True)
            if found["kind"] in FAILURES:
                failures.append(name)
            elif found["kind"] == "refused":
                continue
            elif false := false_triggers(name, found["hits"], release.version, te):
                kinds["with a false trigger"] += 1
                print("  with a false trigger:", *false)
        print(", ".join(f"{count} {kind}" for kind, count in kinds.items()))
        smallest: list[str] = []
        for name in [] if arguments.no_shrinking else failures:
            # A known small failure inside it saves the search.
            if not any(set(each.split("+")) <= set(name.split("+")) for each in smallest):
                smallest.append(shrunk(name, verdict))
                print(f"smallest: {smallest[-1]}: {verdict(smallest[-1])['detail']}", flush=True)
    return int(bool(failures or kinds["with a false trigger"]))


if __name__ == "__main__":
    sys.exit(main())
