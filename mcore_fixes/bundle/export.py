"""Staging a fix as an upstream pull request: its patch with its test, and a description."""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

from .. import bundle, projects
from ..fix import Fix
from . import Commit, Patch, PatchError, patching, stack

UPSTREAM_TESTS = bundle.DATA / "tests" / "upstream"


class TestLayout(NamedTuple):
    our_folder: str  # in UPSTREAM_TESTS
    upstream_folder: str
    command: str  # with which upstream runs one test


class Variant(NamedTuple):
    commits: list[Commit]
    release: str  # that it is for


TEST_LAYOUTS = {
    "megatron-core": TestLayout(
        "megatron_lm",
        "tests/unit_tests",
        "python -m torch.distributed.run --nproc-per-node 8 -m pytest",
    ),
    "megatron-bridge": TestLayout("megatron_bridge", "tests/unit_tests", "pytest"),
    "nemo-toolkit": TestLayout("nemo_toolkit", "tests/collections/nlp", "pytest"),
}
RESULTS = bundle.DATA / "docs" / "results.json"


def test_of(fix: Fix) -> Path:
    """The fix's upstream-style test."""
    return next(UPSTREAM_TESTS.rglob(f"test_{fix.module_name}.py"))


def for_release(fix: Fix, project: str, release: str | None) -> Variant:
    known = bundle.releases_with_patch(fix, project)
    release = release or known[-1]
    patch = bundle.patch_for(fix, bundle.series(project), bundle.release_of(release))
    if patch is None:
        raise PatchError(f"{fix.id} has no patch for {release}. Choose one of {', '.join(known)}.")
    return Variant(patch.commits, release)


def for_checkout(fix: Fix, project: str, checkout: Path) -> Variant:
    """The variant that fits, whatever release the checkout claims to be."""
    patching.require_git()
    tree = next((each for each in patching.trees(checkout) if each.project == project), None)
    if tree is None:
        raise PatchError(f"{fix.id} is for {project}, which is not in {checkout}.")
    variants = [patch for patch in bundle.series(project) if patch.fix_id == fix.id]
    variants.sort(key=lambda p: (tree.release in p.releases, projects.minor(p.releases[0])))
    files = {**patching.read(tree.root, variants), **tree.files}
    clean = {**files, **tree.peeled.clean}
    present = tree.peeled.patches
    if any(patch.fix_id == fix.id for patch in present):
        raise PatchError(f"{checkout} already has the patch of {fix.id}.")
    for patch in reversed(variants):
        with suppress(PatchError):
            # Made anew, as its context may hold the lines of other patches that are in there.
            others = [each for each in tree.patches if each.fix_id != fix.id]
            before, commits = files, []
            for count, commit in enumerate(patch.commits, start=1):
                so_far = Patch(patch.path, bundle.format_mailbox(patch.commits[:count], {}))
                after = stack.build(clean, [*present, so_far], [*others, so_far])
                commits.append(commit._replace(diff=stack.diff(before, after)))
                before = after
            return Variant(commits, tree.version)
    raise PatchError(
        f"No patch of {fix.id} fits {checkout}. Either upstream has fixed it there, which "
        f"`mcore-fixes verify {fix.id}` shows, or export one with --release and rebase it."
    )


def export(fix: Fix, release: str | None, checkout: Path | None, output: Path) -> list[Path]:
    """Write the files, by default for the newest release that has a patch, and return them."""
    # Megatron-FSDP's source is in Megatron-LM, so megatron-core's patch is its pull request too.
    project = next(iter(fix.affected))
    if not bundle.releases_with_patch(fix, project):
        raise PatchError(f"{fix.id} has no patch for {project}. Use the plugin for it.")
    if checkout:
        commits, release = for_checkout(fix, project, checkout)
    else:
        commits, release = for_release(fix, project, release)

    layout = TEST_LAYOUTS[project]
    in_our_folder = test_of(fix).relative_to(UPSTREAM_TESTS / layout.our_folder)
    test_path = f"{layout.upstream_folder}/{in_our_folder.as_posix()}"
    *earlier, last = commits
    last = last._replace(diff=last.diff + _diff_that_adds_the_test(fix, project, test_path))
    trailers = {"Bug": fix.report, "Backport-Of": fix.upstream_commit}
    with_test = bundle.format_mailbox([*earlier, last], trailers)
    results = _describe_results(fix, project, release)
    description = _describe_request(fix, commits, f"    {layout.command} {test_path}\n\n{results}")

    files = {output / f"{fix.id}.patch": with_test, output / f"{fix.id}.md": description}
    for path, text in files.items():
        if path.exists() and path.read_text(encoding="utf-8") != text:
            raise PatchError(f"{path} exists and differs. Move it, or choose another --output.")
    output.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
    return list(files)


def _describe_request(fix: Fix, commits: list[Commit], test: str) -> str:
    is_series = len(commits) > 1
    sections = [f"# {fix.symptom if is_series else commits[0].subject}"]
    sections += ["## Symptom", f"{fix.symptom}." + (f" See {fix.report}." if fix.report else "")]
    sections += ["## Example", fix.example, "## Cause and change"]
    for commit in commits:
        sections += [f"### {commit.subject}"] if is_series else []
        paragraphs = commit.message.split("\n\n")[1:]
        sections += [" ".join(paragraph.split()) for paragraph in paragraphs]
    if fix.patch_needs:
        sections.append(f"This goes together with the changes for {' and '.join(fix.patch_needs)}.")
    return "\n\n".join([*sections, "## Test", test]) + "\n"


def _describe_results(fix: Fix, project: str, release: str) -> str:
    """Those of the nearest release on which the test has run before and after the patch."""
    cells = json.loads(RESULTS.read_text(encoding="utf-8"))[fix.id]
    measured = {
        name.partition("==")[2]: cell
        for name, cell in cells.items()
        if name.startswith(f"{project}==") and "unpatched" in cell
    }
    wanted = projects.minor(release)[1]
    version = min(measured, key=lambda each: abs(projects.minor(each)[1] - wanted))
    cell = measured[version]
    passed, skipped = cell["patched"]
    return (
        f"On {project} {version} with torch {cell['torch']}, on CPU ranks over gloo:\n\n"
        f"- Before: it stops at its first failure, {cell['unpatched']}.\n"
        f"- After: {passed} passed and {skipped} skipped.\n\n"
        "**Neither the change nor its test has run on a GPU or on NCCL.**"
    )


def _diff_that_adds_the_test(fix: Fix, project: str, test_path: str) -> str:
    lines = test_of(fix).read_text(encoding="utf-8").splitlines()
    if project == "megatron-core":  # its CI refuses a new file without this line
        owner = "NVIDIA CORPORATION & AFFILIATES. All rights reserved."
        lines = [f"# Copyright (c) {date.today().year} {owner}", "", *lines]
    return (
        f"diff --git a/{test_path} b/{test_path}\nnew file mode 100644\n"
        f"--- /dev/null\n+++ b/{test_path}\n@@ -0,0 +1,{len(lines)} @@\n"
        + "".join(f"+{line}\n" for line in lines)
    )
