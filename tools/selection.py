"""Which fixes to run on which releases: as a command line names them, or as CI chooses."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Callable, Iterable, Iterator, NamedTuple

from mcore_fixes.engine import registry
from mcore_fixes.fix import Fix
from mcore_fixes.releases import TESTED, Release

from . import docs, environments
from .environments import CI_TORCHES, Setup, is_affected, setup_for, subject, torch_for


class Batch(NamedTuple):
    """Fixes that can share one import of a release."""

    release: Release
    fixes: list[Fix]

    @property
    def setup(self) -> Setup:
        return setup_for(self.release, self.fixes[0])

    @property
    def torch(self) -> str:
        return torch_for(self.release, self.fixes[0])

    @property
    def subject(self) -> Release:
        """The release that the fixes are for."""
        return subject(self.fixes[0], self.release) or self.release

    def __str__(self) -> str:
        if self.subject != self.release:
            return f"{self.release},{self.subject}"
        usual = setup_for(self.release).releases
        other = "" if self.torch == self.release.torch else f",torch=={self.torch}"
        ahead = "".join(f",{each}" for each in self.setup.releases if each not in usual)
        return f"{self.release}{other}{ahead}"


def batches(releases: Iterable[Release], fixes: Iterable[Fix]) -> Iterator[Batch]:
    fixes = list(fixes)
    for release in releases:
        by_setup: dict[tuple[Setup, Release], list[Fix]] = {}
        for fix in fixes:
            if found := subject(fix, release):
                by_setup.setdefault((setup_for(release, fix), found), []).append(fix)
        yield from (Batch(release, each) for each in by_setup.values())


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument(
        "chosen",
        nargs="*",
        type=lambda typed: (
            environments.release(typed) if "==" in typed else environments.fix(typed)
        ),
        metavar="ID|PROJECT==VERSION",
        help="default: every fix, and every release",
    )
    return result


def named(chosen: list[Fix | Release]) -> Iterator[Batch]:
    releases = [each for each in chosen if isinstance(each, Release)]
    fixes = [each for each in chosen if isinstance(each, Fix)]
    return batches(releases or TESTED, fixes or registry.fixes().values())


def report(chosen: Iterable[Batch], problems_of: Callable[[Batch], list[str]]) -> int:
    """Measure each batch, say how it went, and bring the docs up to date."""
    failed = False
    for batch in chosen:
        problems = problems_of(batch)
        print(f"{batch}: {len(problems)} problems", *problems, sep="\n  ", flush=True)
        failed |= bool(problems)
    docs.write()
    return int(failed)


def for_ci() -> list[Batch]:
    """Each fix on one release that has its bug and its patch, in few batches."""
    left = list(registry.fixes().values())
    chosen: list[Batch] = []

    def suits(fix: Fix, row: Release) -> bool:
        with_patch = [r for project in fix.affected for r in environments.with_patch(fix, project)]
        can_run = torch_for(row, fix) in CI_TORCHES and "old" not in row.marks
        if not (can_run and is_affected(fix, row)):
            return False
        # A test with cases for Transformer Engine runs its others beside it too.
        has_all = all(row.project == r.project for r in TESTED if subject(fix, r) not in (None, r))
        return has_all and (subject(fix, row) in with_patch or not with_patch)

    while left:
        counts = Counter(row for row in TESTED for fix in left if suits(fix, row))
        best = max(counts, key=lambda row: ("ci" in row.marks, counts[row]))
        chosen += batches([best], (fix for fix in left if suits(fix, best)))
        left = [fix for fix in left if not suits(fix, best)]
    return chosen
