"""Check the patch series against releases from PyPI.

    ./dev check_patches [--apply-only] [ID ...] [PROJECT==VERSION ...]

The patches must apply, and revert to the same bytes. Each one's test must fail on the clean tree,
and pass with the plugin, with the patches and with both. --apply-only tries subsets instead.
Updates those cells of docs/results.json, and the tables that are made from it.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator, Sequence

from mcore_fixes.bundle import PatchError, export, patching, stack
from mcore_fixes.engine import registry
from mcore_fixes.fix import Fix
from mcore_fixes.releases import Release

from . import results, selection
from .environments import Setup, is_affected, setup_for
from .selection import Batch

# How a test shows a bug, as opposed to a test that could not run.
SIGNS_OF_A_BUG = ("RuntimeError: call of ", "crashes (SIGABRT)")
OFF: dict[str, Any] = {"MCORE_FIXES_DISABLE": "all"}


def survey(root: Path) -> list[patching.Entry]:
    return patching.survey(list(registry.fixes().values()), patching.trees(root))


def patched_copy(source: Path, copy: Path, only: Fix | None = None) -> Path:
    """A copy of a release with one fix's patch, or else with all of them, the opt-in ones too."""
    shutil.copytree(source, copy, copy_function=_link_or_copy)
    patching.change([entry for entry in survey(copy) if only in (None, entry.fix)], reverse=False)
    return copy


def _link_or_copy(source: str, copy: str) -> None:
    """With the same times, so that the bytecode stays valid."""
    same_disk = os.stat(source).st_dev == os.stat(os.path.dirname(copy)).st_dev
    (os.link if same_disk else shutil.copy2)(source, copy)


def applying_problems(source: Path, with_subsets: bool = True) -> Iterator[str]:
    """The subsets are each patch alone, and all but each one."""
    entries = [entry for entry in survey(source) if entry.state != patching.NOT_NEEDED]
    for entry in entries:
        if entry.state != patching.NOT_APPLIED:
            yield f"{entry.fix.id}: {entry.state}: {entry.detail}"
        elif not entry.fix.affected[entry.tree.project].include(entry.tree.version):
            yield f"{entry.fix.id}: its patch also fits {entry.tree.version}, which has no bug"
    tree = entries[0].tree
    good = [entry.patch for entry in entries if entry.patch and entry.state == patching.NOT_APPLIED]
    subsets = [good]
    if with_subsets:
        subsets += [[patch] for patch in good]
        subsets += [[p for p in good if p != patch] for patch in good]
    for subset in subsets:
        patches = [patch for patch in tree.patches if patch in subset]
        try:
            files = stack.build(tree.files, patches, tree.patches)
            if stack.peel(files, tree.patches) != (tree.files, patches):
                yield f"{[patch.fix_id for patch in patches]} do not revert to the same bytes"
        except PatchError as error:
            yield str(error)


def run_tests(
    setup: Setup, fixes: Sequence[Fix], every_case: bool = True, **options: Any
) -> dict[str, Any]:
    """The outcome of each fix's upstream-style test, by fix id."""
    files = {fix.id: export.test_of(fix) for fix in fixes}
    standalone = setup.releases and setup.releases[0].startswith("megatron-fsdp")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        arguments = ["--report", report, "-k", "standalone" if standalone else "", *files.values()]
        if not every_case:
            arguments.append("--two-cases")
        done = setup.run("-m", "tools.on_ranks", *arguments, **options)
        if not report.exists():
            raise RuntimeError(f"the tests did not start:\n{done.stderr[-3000:]}")
        outcomes = json.loads(report.read_text())
    return {fix_id: outcomes[file.name] for fix_id, file in files.items()}


def testing_problems(
    batch: Batch,
    with_plugin: dict[str, Any] | None = None,
    is_thorough: bool = True,
    proofs: dict[str, dict[str, object]] | None = None,
) -> Iterator[str]:
    """Each begins with the id of its fix. A release without patches has only the plugin's part.

    Unless `is_thorough`, the plugin and the patches get two cases of each test, and run apart.
    `proofs` gets each test's result before and after the patches.
    """
    setup, fixes = batch.setup, batch.fixes
    unpatched = run_tests(setup, fixes, **OFF)
    for fix_id, outcome in unpatched.items():
        if not any(failure.startswith(SIGNS_OF_A_BUG) for failure in outcome.get("failures", [])):
            yield f"{fix_id}: its test does not show the bug on the clean tree: {outcome}"
    ways = {"the plugin": with_plugin or run_tests(setup, fixes, is_thorough)}
    with_patch = [fix for fix in fixes if not fix.is_plugin_only]
    if "patch" in batch.subject.marks and with_patch:
        with tempfile.TemporaryDirectory() as folder:
            patched = [patched_copy(setup_for(batch.subject).folders()[0], Path(folder, "patched"))]
            ways["the patches"] = run_tests(setup, with_patch, is_thorough, ahead=patched, **OFF)
            if is_thorough:
                ways["both"] = run_tests(setup, fixes, ahead=patched)
    for fix in fixes:
        for way, outcomes in ways.items():
            if "failures" in outcomes.get(fix.id, {}):
                yield f"{fix.id}: its test fails with {way}: {outcomes[fix.id]['failures']}"
        if proofs is not None:
            proofs[fix.id] = _describe_proof(unpatched[fix.id], ways["the patches"][fix.id])


def _describe_proof(unpatched: dict[str, Any], patched: dict[str, Any]) -> dict[str, object]:
    failed = re.search(r"call of \w*\.?(test_\w+)", " ".join(unpatched.get("failures", [])))
    return {
        "unpatched": f"`{failed[1]}`" if failed else "where a rank aborts",
        "patched": [patched.get(kind, 0) for kind in ("passed", "skipped")],
    }


def mixing_problems(release: Release, patched_fix: Fix) -> Iterator[str]:
    """One fix as a patch, and all others as wrappers. Runs the tests of those that it is near."""
    setup = setup_for(release)
    [patch] = [e.patch for e in survey(setup.folders()[0]) if e.fix is patched_fix and e.patch]
    modules = {name[: -len(".py")].replace("/", ".") for name in patch.files}
    runnable = [
        fix
        for fix in registry.fixes().values()
        if release.project in fix.affected
        and is_affected(fix, release)
        and setup_for(release, fix) == setup
    ]
    near = [f for f in runnable if f is patched_fix or modules & set(f.modules(release.project))]
    if not near:
        return
    with tempfile.TemporaryDirectory() as folder:
        tree = patched_copy(setup.folders()[0], Path(folder, "patched"), only=patched_fix)
        outcomes = run_tests(setup, near, ahead=[tree], MCORE_FIXES_DISABLE=patched_fix.id)
    for fix_id, outcome in outcomes.items():
        if "failures" in outcome:
            yield f"{fix_id}: beside the patch of {patched_fix.id}: {outcome['failures']}"


def harm_problems(setup: Setup, fixes: Sequence[Fix], **options: Any) -> Iterator[str]:
    """A test that passes without its fix has to give the same bits with it."""
    plain, wrapped = run_tests(setup, fixes, **options, **OFF), run_tests(setup, fixes, **options)
    for fix in fixes:
        if "failures" in wrapped[fix.id]:
            yield f"{fix.id}: its test fails with the plugin: {wrapped[fix.id]['failures']}"
        elif plain[fix.id].get("bits", wrapped[fix.id]["bits"]) != wrapped[fix.id]["bits"]:
            yield f"{fix.id}: the plugin changes the bits of a test that passes without it"


def prove(whole: Batch, with_tests: bool, with_plugin: dict[str, Any] | None = None) -> list[str]:
    """Record the proof of each patch that the batch's release has, and return the problems."""
    fixes = [f for f in whole.fixes if is_affected(f, whole.release) and not f.is_plugin_only]
    batch = Batch(whole.release, fixes)
    if not batch.fixes or "patch" not in batch.subject.marks:
        return []
    source = setup_for(batch.subject).folders()[0]
    problems = list(applying_problems(source, with_subsets=not with_tests))
    if not problems and with_tests:
        proofs: dict[str, dict[str, object]] = {}
        problems = list(testing_problems(batch, with_plugin, proofs=proofs))
        for fix in batch.fixes:
            is_proved = not any(problem.startswith(f"{fix.id}:") for problem in problems)
            results.update(fix.id, str(batch.release), patch_proved=is_proved, **proofs[fix.id])
    return problems


def main() -> int:
    parser = selection.parser(__doc__)
    parser.add_argument("--apply-only", action="store_true", help="run no tests")
    arguments = parser.parse_args()
    batches = (each for each in selection.named(arguments.chosen) if "patch" in each.subject.marks)
    return selection.report(batches, lambda batch: prove(batch, not arguments.apply_only))


if __name__ == "__main__":
    sys.exit(main())
