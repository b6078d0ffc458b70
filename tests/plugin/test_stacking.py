"""Patches that touch neighbouring lines, in every subset and from every subset."""

import itertools

import pytest

from mcore_fixes import bundle
from mcore_fixes.bundle import Patch, PatchError, stack

CLEAN = {"f.py": "".join(f"line {n}\n" for n in range(12)).encode()}
EDITS = {
    "changes": (b"line 4\n", b"four\nand more\n"),
    "adjacent": (b"line 5\n", b"five\n"),
    "inserts": (b"line 7\n", b"before seven\nline 7\n"),
}


def edited(files, names, edits=EDITS):
    text = files["f.py"]
    for name in names:
        text = text.replace(*edits[name])
    return {"f.py": text}


def series(is_stacked, edits=EDITS):
    """Each made against the release, or on top of those before it."""
    patches = []
    for index, name in enumerate(edits):
        base = edited(CLEAN, list(edits)[: index * is_stacked], edits)
        text = f"Fix-Id: {name}\n---\n{stack.diff(base, edited(base, [name], edits))}"
        patches.append(Patch(bundle.DATA / f"{index}-{name}.patch", text))
    return patches


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize(
    "names", [names for n in range(4) for names in itertools.combinations(EDITS, n)], ids="+".join
)
def test_any_subset_is_built_and_recognised(names, is_stacked):
    patches = series(is_stacked)
    chosen = [patch for patch in patches if patch.fix_id in names]
    files = stack.build(CLEAN, chosen, patches)
    assert files == edited(CLEAN, names)
    assert stack.peel(files, patches) == (CLEAN, chosen)


def test_patch_that_changes_anothers_lines_needs_it():
    edits = {"first": (b"line 4\n", b"four\n"), "second": (b"four\n", b"FOUR\n")}
    first, second = patches = series(True, edits)
    both = stack.build(CLEAN, patches, patches)
    assert stack.peel(both, patches) == (CLEAN, [first, second])
    with pytest.raises(PatchError, match=r"second changes the same lines of f\.py as one of first"):
        stack.build(CLEAN, [second], patches)


def test_fork_that_looks_like_a_patch_out_of_context_is_no_patch():
    fork = {"f.py": edited(CLEAN, ["adjacent"])["f.py"].replace(b"line 6", b"theirs")}
    assert stack.peel(fork, series(False)) == (fork, [])
