"""Check the patch series against releases from PyPI.

    python -m tools.check_patches [--apply-only] [PROJECT==VERSION ...]

Each patch must apply alone and with the others, and revert to the same bytes. Its test must fail
on the clean tree, pass on the patched one, and pass with the plugin on top. For a release that
no patch names yet, this says which of the existing ones would fit.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, Sequence

from mcore_fixes import bundle, export, patching, states
from mcore_fixes.fix import Fix

from .environments import ALL, Setup, release, setup_of

# How a test shows a fault, as opposed to a test that could not run.
FAULTS = ("RuntimeError: call of ", "crashes (SIGABRT)")


def has_patches(project: str, version: str) -> bool:
    return any(bundle.patch_for(fix, project, version) for fix in states.fixes.values())


PATCHED = [(project, version) for project, version in ALL if has_patches(project, version)]


def survey(root: Path, fixes: Sequence[Fix] = ()) -> list[patching.Entry]:
    return patching.survey(fixes or list(states.fixes.values()), patching.trees(root))


def patched_copy(source: Path, copy: Path) -> Path:
    """A copy of a release with its whole series applied."""
    shutil.copytree(source, copy)
    patching.change(survey(copy), reverse=False)
    return copy


def applying_problems(source: Path) -> Iterator[str]:
    entries = [entry for entry in survey(source) if entry.state != patching.NOT_NEEDED]
    for entry in entries:
        if entry.state != patching.NOT_APPLIED:
            yield f"{entry.fix.id}: {entry.state}: {entry.detail}{_would_fit(entry)}"
    good = [entry.patch for entry in entries if entry.patch and entry.state == patching.NOT_APPLIED]
    for patches in [*([patch] for patch in good), good]:
        with tempfile.TemporaryDirectory() as folder:
            for path, content in patching.patched_files(source, patches, reverse=False).items():
                copy = Path(folder, path.relative_to(source))
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
            reverted = patching.patched_files(Path(folder), patches[::-1], reverse=True)
            for copy, content in reverted.items():
                if (source / copy.relative_to(folder)).read_bytes() != content:
                    yield f"reverting {[patch.fix_id for patch in patches]} changes {copy.name}"


def _would_fit(entry: patching.Entry) -> str:
    for patch in reversed(bundle.series(entry.tree.project)):
        with suppress(bundle.PatchError):
            if patch.fix_id == entry.fix.id:
                patching.patched_files(entry.tree.root, [patch], reverse=False)
                return f" ({patch.path.name} would fit)"
    return ""


def run_tests(setup: Setup, fixes: Sequence[Fix], **options: Any) -> dict[str, Any]:
    """The outcome of each fix's upstream-style test, by fix id."""
    files = {fix.id: export.test_of(fix) for fix in fixes}
    standalone = setup.releases and setup.releases[0].startswith("megatron-fsdp")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        arguments = ["--report", report, "-k", "standalone" if standalone else "", *files.values()]
        done = setup.run("-m", "tools.on_ranks", *arguments, **options)
        if not report.exists():
            raise RuntimeError(f"the tests did not start:\n{done.stderr[-3000:]}")
        outcomes = json.loads(report.read_text())
    return {fix_id: outcomes[file.name] for fix_id, file in files.items()}


def testing_problems(setup: Setup, fixes: Sequence[Fix]) -> Iterator[str]:
    for fix_id, outcome in run_tests(setup, fixes, MCORE_FIXES_DISABLE="all").items():
        if not any(failure.startswith(FAULTS) for failure in outcome.get("failures", [])):
            yield f"{fix_id}: its test does not show the fault on the clean tree: {outcome}"
    with tempfile.TemporaryDirectory() as folder:
        patched = [patched_copy(setup.folders()[0], Path(folder, "patched"))]
        for tree, disabled in (("patched tree", "all"), ("patched tree with the plugin", "")):
            outcomes = run_tests(setup, fixes, ahead=patched, MCORE_FIXES_DISABLE=disabled)
            for fix_id, outcome in outcomes.items():
                if "failures" in outcome:
                    yield f"{fix_id}: its test fails on the {tree}: {outcome['failures']}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("releases", nargs="*", type=release, help="default: all that have patches")
    parser.add_argument("--apply-only", action="store_true", help="run no tests")
    arguments = parser.parse_args()
    failed = False
    for project, version in arguments.releases or PATCHED:
        setup = setup_of(project, version)
        problems = list(applying_problems(setup.folders()[0]))
        fixes = [entry.fix for entry in survey(setup.folders()[0]) if entry.patch]
        if not problems and not arguments.apply_only:
            problems = list(testing_problems(setup, fixes))
        print(f"{project} {version}: {len(fixes)} patches, {len(problems)} problems", flush=True)
        print("".join(f"  {problem}\n" for problem in problems), end="", flush=True)
        failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
