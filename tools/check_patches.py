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
from pathlib import Path
from typing import Any, Iterator, Sequence

from mcore_fixes import bundle, export, patching, stack, states
from mcore_fixes.fix import Fix

from .environments import ALL, Setup, release, setup_of

# How a test shows a fault, as opposed to a test that could not run.
FAULTS = ("RuntimeError: call of ", "crashes (SIGABRT)")


def has_patches(project: str, version: str) -> bool:
    return any(
        bundle.patch_for(fix, bundle.series(project), bundle.release_of(version))
        for fix in states.fixes.values()
    )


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
            yield f"{entry.fix.id}: {entry.state}: {entry.detail}"
    tree = patching.trees(source)[0]
    good = [entry.patch for entry in entries if entry.patch and entry.state == patching.NOT_APPLIED]
    subsets = [*([patch] for patch in good), *([p for p in good if p != patch] for patch in good)]
    subsets += [
        good,
        [
            patch
            for patch in tree.patches
            if patch.is_superseded and tree.releases[0] in patch.releases
        ],
    ]
    for subset in subsets:
        patches = [patch for patch in tree.patches if patch in subset]
        try:
            files = stack.build(tree.files, patches, tree.patches)
            if stack.peel(files, tree.patches) != (tree.files, patches):
                yield f"{[patch.fix_id for patch in patches]} do not revert to the same bytes"
        except bundle.PatchError as error:
            yield str(error)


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
        ways = {
            "the plugin": run_tests(setup, fixes),
            "the patches": run_tests(setup, fixes, ahead=patched, MCORE_FIXES_DISABLE="all"),
            "both": run_tests(setup, fixes, ahead=patched),
        }
    for fix in fixes:
        wrapped = ways["the plugin"][fix.id].get("bits", {})
        for way, outcomes in ways.items():
            if "failures" in outcomes[fix.id]:
                yield f"{fix.id}: its test fails with {way}: {outcomes[fix.id]['failures']}"
            elif odd := [t for t, b in outcomes[fix.id]["bits"].items() if wrapped.get(t, b) != b]:
                yield f"{fix.id}: with {way}, other bits than with the plugin in {odd}"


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
