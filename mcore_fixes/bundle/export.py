"""Staging a fix as an upstream pull request: its patch with its test, and a description."""

from __future__ import annotations

import email.policy
import re
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

from .. import bundle, projects
from ..fix import Fix
from . import Patch, PatchError, patching, stack

UPSTREAM_TESTS = bundle.DATA / "tests" / "upstream"


class TestLayout(NamedTuple):
    our_folder: str  # in UPSTREAM_TESTS
    upstream_folder: str
    command: str  # with which upstream runs one test


class Variant(NamedTuple):
    patch: Patch
    release: str  # that it is for


TEST_LAYOUTS = {
    "megatron-core": TestLayout(
        "megatron_lm",
        "tests/unit_tests",
        "python -m torch.distributed.run --nproc-per-node 8 -m pytest",
    ),
    "nemo-toolkit": TestLayout("nemo_toolkit", "tests/collections/nlp", "pytest"),
}
# Header lines that mean nothing upstream.
OUR_HEADERS = re.compile(r"\n(Fix-Id|Applies-To|Upstream-Status): .*|\nBug: none.*")


def test_of(fix: Fix) -> Path:
    """The fix's upstream-style test."""
    return next(UPSTREAM_TESTS.rglob(f"test_{fix.module_name}.py"))


def for_release(fix: Fix, project: str, release: str | None) -> Variant:
    known = bundle.releases_with_patch(fix, project)
    release = release or known[-1]
    patch = bundle.patch_for(fix, bundle.series(project), bundle.release_of(release))
    if patch is None:
        raise PatchError(f"{fix.id} has no patch for {release}. Choose one of {', '.join(known)}.")
    return Variant(patch, release)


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
            series = [*(each for each in tree.patches if each.fix_id != fix.id), patch]
            diff = stack.diff(files, stack.build(clean, [*present, patch], series))
            header, _, _ = patch.text.partition("diff --git")
            return Variant(Patch(patch.path, header + diff), tree.version)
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
        patch, release = for_checkout(fix, project, checkout)
    else:
        patch, release = for_release(fix, project, release)

    layout = TEST_LAYOUTS[project]
    in_our_folder = test_of(fix).relative_to(UPSTREAM_TESTS / layout.our_folder)
    test_path = f"{layout.upstream_folder}/{in_our_folder.as_posix()}"
    header, _, rest = patch.text.partition("\n---\n")
    header = OUR_HEADERS.sub("", header).rstrip()
    diff = rest[rest.index("diff --git") :]
    with_test = f"{header}\n---\n{diff}{_diff_that_adds_the_test(fix, project, test_path)}"
    message = email.message_from_string(header, policy=email.policy.default)  # unfolds the subject
    description = (
        f"# {message['Subject'].replace('[PATCH] ', '')}\n\n{message.get_payload()}\n\n"
        f"## Reproducer\n\n{fix.example}\n\n"
        f"## Test\n\nAgainst {project} {release}:\n\n    {layout.command} {test_path}\n"
    )

    files = {output / f"{fix.id}.patch": with_test, output / f"{fix.id}.md": description}
    for path, text in files.items():
        if path.exists() and path.read_text(encoding="utf-8") != text:
            raise PatchError(f"{path} exists and differs. Move it, or choose another --output.")
    output.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
    return list(files)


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
