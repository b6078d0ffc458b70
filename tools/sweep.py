"""Check seeded random cases with the oracle, and shrink each failure to its fewest options.

    ./dev sweep megatron-core==0.16.1 [--cases N] [--seed N] [CASE ...]

A case is its options joined with `+`, as in sp+ep+per-token: see tools/oracle/options.py. The
opt-in fixes are on, unless the environment says otherwise.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import random
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from typing import Any, Callable, Iterator

from mcore_fixes import audit, triggers
from mcore_fixes.engine import registry
from mcore_fixes.recipe import settings

from . import environments
from .oracle.options import OPTIONS, case_of

MOST_RANKS = 8
FAILURES = ("differs", "broke")
FALSE_TRIGGER = "with a false trigger"
Oracle = Callable[[str], Any]


@contextmanager
def oracle(setup: environments.Setup, verbose: bool = False, **variables: str) -> Iterator[Oracle]:
    """A function from a case's name to its verdict. The release is imported once."""
    with subprocess.Popen(
        [setup.base.interpreter(), "-m", "tools.oracle"],
        env={**setup.environment(), "MCORE_FIXES_ENABLE": "all", **variables},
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


def false_triggers(name: str, hits: list[str], version: str, te: str | None = None) -> list[str]:
    """The fixes whose hits in that case belie what `audit` says of it."""
    layouts = case_of(name), case_of(name).after_resuming()
    runs = [settings.add_derived({**settings.DEFAULTS, **each.as_arguments()}) for each in layouts]
    versions: dict[str, str | None] = {triggers.CORE: version, triggers.TE: te or "0"}
    found = []
    for fix in registry.fixes().values():
        said = {audit.judge(fix, run, versions).verdict for run in runs}
        is_too_narrow = fix.id in hits and said == {audit.NOT_EXPOSED}
        is_too_wide = fix.id not in hits and audit.EXPOSED in said
        if is_too_narrow or is_too_wide:
            found.append(fix.id)
    return found


def random_cases(seed: int) -> Iterator[str]:
    chance = random.Random(seed)
    while True:
        chosen = chance.sample(list(OPTIONS), chance.randint(2, 7))
        name = "+".join(option for option in OPTIONS if option in chosen)
        case = case_of(name)
        # global-aux's reference has larger micro batches, which weight masked tokens otherwise.
        # The stand-in for attention has no sinks.
        apart = [("global-aux", "reshard"), ("sinks", "mla")]
        apart += [("sinks", cp) for cp in ("cp", "cp-a2a", "cp-gather")]
        apart += [("vs-local", "zero-centered")]  # which the local spec's norm lacks
        if "per-token" not in chosen:
            apart += [("global-aux", "uneven"), ("global-aux", "empty")]
        if "untied" not in chosen:  # Megatron refuses to defer for a frozen weight
            apart += [("frozen", "defer")]
        is_comparable = not any(set(pair) <= set(chosen) for pair in apart)
        is_moe_without_sp = (
            "tp" in chosen and "sp" not in chosen and "num_moe_experts" in case.config
        )
        if case.world_size <= MOST_RANKS and is_comparable and not is_moe_without_sp:
            yield name


def shrunk(name: str, verdict: Oracle) -> str:
    """The same kind of failure, with no option that it can do without."""
    options = name.split("+")
    for option in options:
        fewer = "+".join(each for each in options if each != option)
        if verdict(fewer)["kind"] == verdict(name)["kind"]:
            return shrunk(fewer, verdict) if fewer else fewer
    return name


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("release", type=environments.release, metavar="megatron-core==VERSION")
    parser.add_argument("names", nargs="*", metavar="CASE", help="default: random ones")
    parser.add_argument("--cases", type=int, default=200, help="that Megatron accepts")
    parser.add_argument("--transformer-engine", default="2.16.1", metavar="VERSION")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show the ranks' own output")
    arguments = parser.parse_intermixed_args()
    variables = {k: v for k, v in os.environ.items() if k.startswith("MCORE_FIXES_")}
    kinds: Counter[str] = Counter()
    smallest: dict[str, str] = {}
    version, te = arguments.release.version, arguments.transformer_engine
    setup = environments.setup_for(arguments.release).beside(f"transformer-engine=={te}")
    with oracle(setup, arguments.verbose, **variables) as verdict:
        for name in arguments.names or random_cases(arguments.seed):
            found = verdict(name)
            kinds[found["kind"]] += 1
            print(name, found["kind"], *found["hits"], found["detail"], flush=True)
            ran = found["kind"] in ("agrees", "differs") and not variables
            if ran and (false := false_triggers(name, found["hits"], version, te)):
                kinds[FALSE_TRIGGER] += 1
                print(f"  {FALSE_TRIGGER}:", *false)
            if found["kind"] in FAILURES and not arguments.names:
                # A known small failure inside it saves the search.
                own = set(name.split("+"))
                known = next((each for each in smallest if set(each.split("+")) <= own), None)
                small = known or shrunk(name, verdict)
                smallest[small] = verdict(small)["detail"]
            if sum(kinds.values()) - kinds["refused"] - kinds[FALSE_TRIGGER] == arguments.cases:
                break
    print(", ".join(f"{count} {kind}" for kind, count in kinds.items()))
    for name, detail in smallest.items():
        print(f"smallest: {name}: {detail}")
    return int(any(kinds[kind] for kind in (*FAILURES, FALSE_TRIGGER)))


if __name__ == "__main__":
    sys.exit(main())
